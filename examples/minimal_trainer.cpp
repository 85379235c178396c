// Learns which of two rings a point lies on, on any number of ranks. It can be stopped and resumed.
//   lockstep run -n 2 -- ./minimal_trainer runs/rings
#include <lockstep/lockstep.h>

#include <iostream>

using namespace lockstep;

constexpr int64_t kSamples = 1000, kSteps = 300;

// A module is a plain struct. visit() names its parts, and those become the names in a saved file.
struct Classifier {
  nn::Linear hidden{2, 32};
  nn::Linear output{32, 2};

  void visit(nn::Visitor& v) {
    v("hidden", hidden);
    v("output", output);
  }
  Tensor operator()(const Tensor& points) const { return output(relu(hidden(points))); }
};

int main(int argc, char** argv) {
  train::install_stop_handlers();
  const dist::Group world = dist::init();
  const std::string folder = argc > 1 ? argv[1] : "runs/rings";

  // With one seed, every rank makes the same data.
  manual_seed(1);
  const Tensor labels = randint(0, 2, {kSamples});
  const Tensor angle = rand({kSamples}) * 6.2832;
  const Tensor radius = labels + 1 + 0.1 * randn({kSamples});
  const Tensor points = stack({radius * angle.cos(), radius * angle.sin()}, 1);

  Classifier model;
  dist::DistributedDataParallel ddp{model, world};
  optim::AdamW optimizer{nn::parameters(model), {.lr = 0.01}};
  train::Sampler sampler{kSamples, world, {.batch_size = 50, .seed = 1}};
  train::Checkpoints checkpoints{folder, world};

  for (int64_t step = checkpoints.restore(model, optimizer); step < kSteps;) {
    const Tensor mine = sampler.indices(step);  // this rank's part of the step's 50 samples
    const Tensor loss = cross_entropy(model(points.index_select(0, mine)), labels.index_select(0, mine));
    optimizer.zero_grad();
    ddp.backward(loss, mine.numel());
    optimizer.step();
    ++step;

    const bool stop = train::stop_requested(world);
    if (stop || step % 100 == 0) {
      checkpoints.save(step, model, optimizer);
      if (world.rank() == 0) std::cout << "step " << step << ": loss " << ddp.mean_loss() << std::endl;
    }
    if (stop) return 75;
  }

  NoGradGuard no_grad;
  const double accuracy = (model(points).argmax(1) == labels).sum().item<double>() / kSamples;
  if (world.rank() == 0) {
    std::cout << "accuracy " << accuracy << std::endl;
    nn::save_safetensors(nn::state_dict(model), folder + "/model.safetensors");
  }
  return accuracy > 0.95 ? 0 : 1;
}

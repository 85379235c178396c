// A convolutional network for Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), trained on any number of ranks.
//   lockstep run -n 2 -- fashion_mnist [FOLDER [EPOCHS [IMAGES]]]
// FOLDER has the four gzipped IDX files, as Debian's dataset-fashion-mnist installs them. IMAGES limits both
// sets.
#include <lockstep/lockstep.h>

#include <chrono>
#include <iostream>
#include <string>

using namespace lockstep;

constexpr int64_t kBatch = 128, kEpochs = 5;
constexpr uint64_t kSeed = 1;

struct Split {
  Tensor pixels, labels;

  Split(const std::string& prefix, int64_t limit)
      : pixels(train::load_idx(prefix + "-images-idx3-ubyte.gz").slice(0, 0, limit)),
        labels(train::load_idx(prefix + "-labels-idx1-ubyte.gz").slice(0, 0, limit).to(DType::Int64)) {}

  /// [samples, 1, 28, 28], scaled by the training set's mean and standard deviation.
  Tensor images(const Tensor& samples) const {
    return (pixels.index_select(0, samples).unsqueeze(1) - 72.9) / 90.0;
  }
};

// A ReLU after the pooling gives what one before it would, from a quarter of the elements.
nn::Sequential make_model() {
  return nn::Sequential{nn::Conv2d{1, 32, 5, {.padding = 2}},
                        nn::MaxPool2d{2},
                        nn::ReLU{},  //
                        nn::Conv2d{32, 64, 5, {.padding = 2}},
                        nn::MaxPool2d{2},
                        nn::ReLU{},  //
                        nn::Flatten{},
                        nn::Linear{64 * 7 * 7, 1024},
                        nn::ReLU{},
                        nn::Dropout{0.4},
                        nn::Linear{1024, 10}};
}

double accuracy(const nn::Sequential& model, const Split& data, const dist::Group& world) {
  const NoGradGuard no_grad;
  nn::eval(model);
  const train::Sampler sampler{data.labels.size(0), world, {.batch_size = kBatch, .shuffle = false}};
  dist::Mean correct;
  for (int64_t step = 0; step < sampler.steps_per_epoch(); ++step) {
    const Tensor samples = sampler.indices(step);
    correct.add(model(data.images(samples)).argmax(1) == data.labels.index_select(0, samples));
  }
  nn::train(model);
  return correct.across(world).value();
}

double fit(const std::string& folder, int64_t epochs, int64_t limit) {
  const dist::Group world = dist::init();
  const Split training{folder + "/train", limit}, test{folder + "/t10k", limit};
  const train::Sampler sampler{training.labels.size(0), world, {.batch_size = kBatch, .seed = kSeed}};
  const int64_t per_epoch = sampler.steps_per_epoch(), steps = epochs * per_epoch;

  manual_seed(kSeed);
  const nn::Sequential model = make_model();
  dist::DistributedDataParallel ddp{model, world};
  optim::AdamW optimizer{nn::parameters(model), {.weight_decay = 0.05}};
  const optim::Schedule schedule{
      .lr = 2e-3, .decay = optim::Decay::Cosine, .steps = steps, .warmup = steps / 10};

  double score = 0;
  for (int64_t epoch = 0; epoch < epochs; ++epoch) {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t step = epoch * per_epoch; step < (epoch + 1) * per_epoch; ++step) {
      const RandomScope scope{kSeed, step,
                              sampler.share(step).begin};  // the same dropout on any number of ranks
      const Tensor samples = sampler.indices(step);
      optimizer.zero_grad();
      ddp.backward(cross_entropy(model(training.images(samples)), training.labels.index_select(0, samples)),
                   samples.numel());
      optimizer.set_lr(schedule(step));
      optimizer.step();
    }
    const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - start;
    score = accuracy(model, test, world);
    if (world.rank() == 0) {
      std::cout << "epoch " << epoch + 1 << ": test accuracy " << 100 * score << "%, "
                << elapsed.count() / per_epoch << " ms a step" << std::endl;
    }
  }
  return score;
}

int main(int argc, char** argv) try {
  const double score = fit(argc > 1 ? argv[1] : "/usr/share/datasets/fashion-mnist",
                           argc > 2 ? std::stoll(argv[2]) : kEpochs, argc > 3 ? std::stoll(argv[3]) : 60000);
  return score > 0.5 ? 0 : 1;  // guessing gives 0.1
} catch (const Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
} catch (const std::logic_error&) {
  std::cerr << "usage: fashion_mnist [FOLDER [EPOCHS [IMAGES]]]\n";
  return 2;
}

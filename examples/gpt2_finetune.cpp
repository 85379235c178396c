// Fine-tunes GPT-2 (Radford et al., 2019) on any number of ranks, and saves it under Hugging Face's tensor
// names.
//   lockstep run -n 2 -- gpt2_finetune MODEL_FOLDER TOKENS.bin OUT.safetensors [STEPS]
// MODEL_FOLDER has config.json and model.safetensors. TOKENS.bin has 16-bit GPT-2 token ids, as nanoGPT
// writes them.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "gpt2.h"

using namespace lockstep;

constexpr int64_t kBatch = 4, kLength = 128, kSteps = 100;
constexpr uint64_t kSeed = 1;

/// Window i is the `length` tokens from i * length on, and one more for the last target.
Tensor read_windows(const std::string& path, const Tensor& windows, int64_t length) {
  std::ifstream file{path, std::ios::binary};
  std::vector<uint16_t> row(length + 1);
  std::vector<int64_t> ids;
  for (const int64_t window : windows.to_vector<int64_t>()) {
    file.seekg(2 * window * length).read(reinterpret_cast<char*>(row.data()), 2 * (length + 1));
    if (!file) throw Error("cannot read " + path);
    ids.insert(ids.end(), row.begin(), row.end());
  }
  return tensor(ids).view({windows.numel(), length + 1});
}

void fine_tune(const std::string& folder, const std::string& tokens, const std::string& out, int64_t steps) {
  const dist::Group world = dist::init();
  const gpt2::Model model = gpt2::load(folder);
  const int64_t length = std::min(kLength, model.positions.weight.size(0));
  const int64_t windows = (static_cast<int64_t>(std::filesystem::file_size(tokens)) / 2 - 1) / length;
  if (windows < 1) throw InputError(tokens + " needs more than " + std::to_string(length) + " tokens.");

  const train::Sampler sampler{windows, world, {.batch_size = kBatch, .seed = kSeed}};
  dist::DistributedDataParallel ddp{model, world};
  optim::AdamW optimizer{nn::parameters(model)};
  const optim::Schedule schedule{
      .lr = 5e-5, .decay = optim::Decay::Cosine, .steps = steps, .warmup = steps / 10};

  for (int64_t step = 0; step < steps; ++step) {
    const RandomScope scope{kSeed, step, sampler.share(step).begin};
    const Tensor ids = read_windows(tokens, sampler.indices(step), length), targets = ids.slice(1, 1);
    optimizer.zero_grad();
    // The fused loss never holds all of the logits, which are the largest tensor of a step.
    ddp.backward(
        linear_cross_entropy(model.features(ids.slice(1, 0, length)), model.tokens.weight, {}, targets),
        targets.numel());
    optim::clip_grad_norm_(nn::parameters(model), 1.0);
    optimizer.set_lr(schedule(step));
    optimizer.step();
    if (world.rank() == 0) std::cout << "step " << step + 1 << ": loss " << ddp.mean_loss() << std::endl;
  }
  if (world.rank() == 0) nn::save_safetensors(nn::state_dict(model), out, {{"format", "pt"}});
}

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::cerr << "usage: gpt2_finetune MODEL_FOLDER TOKENS.bin OUT.safetensors [STEPS]\n";
    return 2;
  }
  fine_tune(argv[1], argv[2], argv[3], argc > 4 ? std::stoll(argv[4]) : kSteps);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

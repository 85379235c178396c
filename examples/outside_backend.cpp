// The least that a new device needs: memory and copies. Every kernel that it lacks runs on the host, so an
// LSTM trains on it at once, and kernels can then be added in order of their cost.
#include <lockstep/kernels/backend.h>
#include <lockstep/lockstep.h>

#include <cstdlib>
#include <cstring>
#include <iostream>

using namespace lockstep;

class ToyBackend final : public kernels::Backend {
 public:
  ToyBackend() : Backend("toy") { add_kernel<kernels::Matmul>(multiply); }

  int device_count() const override { return 1; }
  void* allocate(int /*device*/, size_t bytes) override { return std::aligned_alloc(64, bytes); }
  void release(int /*device*/, void* memory, size_t /*bytes*/) noexcept override { std::free(memory); }
  void copy(kernels::Stream /*stream*/, void* to, const void* from, size_t bytes,
            kernels::CopyKind /*kind*/) override {
    std::memcpy(to, from, bytes);
  }

 private:
  // A real device would call its own library here. This one's memory is the host's, so it borrows the CPU's
  // kernel.
  static void multiply(kernels::Stream /*stream*/, const kernels::Matmul& product) { product.run_on_cpu(); }
};

struct WaveForecaster {
  nn::LSTM rnn{1, 16};
  nn::Linear head{16, 1};

  void visit(nn::Visitor& v) {
    v("rnn", rnn);
    v("head", head);
  }
  Tensor operator()(const Tensor& x) const { return head(rnn(x).output); }
};

int main() {
  kernels::register_backend(std::make_unique<ToyBackend>());
  const Device device{"toy"};

  const WaveForecaster model;
  optim::Adam optimizer{nn::parameters(model), {.lr = 0.02}};
  nn::to(model, device);  // The flat weights and the optimizer follow.

  // [time, batch, 1]: eight sine waves, each at its own phase.
  const Tensor waves = (arange(21.).view({21, 1, 1}) * 0.5 + arange(8.).view({1, 8, 1})).sin().to(device);
  double loss = 0;
  for (int step = 0; step < 100; ++step) {
    const Tensor error = (model(waves.slice(0, 0, 20)) - waves.slice(0, 1, 21)).square().mean();
    optimizer.zero_grad();
    error.backward();
    optimizer.step();
    loss = error.item<double>();
  }

  std::cout << "loss " << loss << " on " << device << ", with " << kernels::fallback_count()
            << " host fallbacks\n";
  return loss < 0.02 && model.rnn.is_flat() ? 0 : 1;
}

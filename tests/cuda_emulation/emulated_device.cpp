#include "tests/cuda_emulation/emulated_device.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "lockstep/kernels/cuda/device/keys.cuh"
#include "lockstep/kernels/geometry.h"
#include "lockstep/kernels/launch.h"

namespace lockstep::test {
namespace {

using kernels::Array;
using kernels::Stream;

// All ones is NaN in each floating dtype, and -1 as an index, so reading what was never written shows.
std::byte* poisonous_bytes(size_t bytes, size_t alignment = 16) {
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, bytes) != 0) throw std::bad_alloc{};
  return static_cast<std::byte*>(std::memset(memory, 0xFF, bytes));
}

class HostMemoryBackend : public kernels::Backend {
 public:
  using Backend::Backend;
  int device_count() const override { return 1; }
  void* allocate(int /*device*/, size_t bytes) override { return poisonous_bytes(bytes, 64); }
  void release(int /*device*/, void* memory, size_t /*bytes*/) noexcept override { std::free(memory); }
  void copy(Stream /*stream*/, void* to, const void* from, size_t bytes,
            kernels::CopyKind /*kind*/) override {
    std::memmove(to, from, bytes);
  }
};

/// The kernels as the CUDA back end gets them.
class KernelBackend final : public HostMemoryBackend, public kernels::cuda::DeviceContext {
 public:
  KernelBackend() : HostMemoryBackend("emulated_kernels") { kernels::cuda::add_device_kernels(*this, *this); }

  CUstream_st* activate(Stream /*stream*/) override { return nullptr; }
  std::shared_ptr<void> scratch(Stream /*stream*/, size_t bytes) override {
    return {poisonous_bytes(bytes), std::free};
  }
  kernels::cuda::DeviceError* error_record(int /*device*/) override { return &error_; }
  void synchronize(Stream /*stream*/) override {
    if (error_.kind != 0) kernels::cuda::throw_device_error(std::exchange(error_, {}));
  }

  bool run(Stream /*stream*/, const kernels::KernelCall& call) override {
    const std::string_view name = call.name();
    if (name != "matmul" && !name.starts_with("conv") && !name.starts_with("rnn")) return false;
    call.run_on_host();
    return true;
  }

 private:
  kernels::cuda::DeviceError error_{};
};

/// A copy of some operands' memory in a block of just that size, at the same alignment.
class ExactBuffer {
 public:
  ExactBuffer(std::byte* begin, std::byte* end)
      : original_(begin),
        bytes_(end - begin),
        lead_(reinterpret_cast<uintptr_t>(begin) % 16),
        block_(poisonous_bytes(lead_ + bytes_)) {
    std::memcpy(block_ + lead_, original_, bytes_);
    __asan_poison_memory_region(block_, lead_);
  }
  ExactBuffer(const ExactBuffer&) = delete;
  ExactBuffer& operator=(const ExactBuffer&) = delete;
  ~ExactBuffer() { std::free(block_); }

  void take(const kernels::Operands::Entry& operand) {
    operand.array->data = block_ + lead_ + (operand.array->as<std::byte>() - original_);
    written_ |= operand.written;
  }
  void finish(const char* key_name) const {
    if (written_) std::memcpy(original_, block_ + lead_, bytes_);
    EXPECT_EQ(std::memcmp(original_, block_ + lead_, bytes_), 0) << key_name << " wrote to an input";
  }

 private:
  std::byte* original_;
  size_t bytes_, lead_;
  std::byte* block_;
  bool written_ = false;
};

// Tensors come from a cache of rounded sizes, and views lie inside larger tensors, so an overrun of either
// would go unseen. Operands that overlap share a buffer.
std::deque<ExactBuffer> move_to_exact_buffers(std::vector<kernels::Operands::Entry> operands) {
  std::ranges::sort(operands, {}, [](const auto& operand) { return operand.array->data; });
  std::deque<ExactBuffer> buffers;
  for (size_t first = 0, next = 0; first < operands.size();) {
    std::byte *begin = operands[first].array->as<std::byte>(), *end = begin;
    do {
      const Array& array = *operands[next].array;
      end = std::max(end, array.as<std::byte>() + extent(array.sizes, array.strides) * size_of(array.dtype));
    } while (++next < operands.size() && operands[next].array->as<std::byte>() < end);
    ExactBuffer& buffer = buffers.emplace_back(begin, end);
    for (; first < next; ++first) buffer.take(operands[first]);
  }
  return buffers;
}

/// Passes each call on to a KernelBackend, with its operands in exact buffers.
class EmulatedBackend final : public HostMemoryBackend {
 public:
  template <class... Keys>
  EmulatedBackend(Device inner, kernels::cuda::KeyList<Keys...> /*keys*/)
      : HostMemoryBackend("emulated"), inner_(inner) {
    (pass_on<Keys>(), ...);
  }

  void synchronize(Stream stream) override { inner_.backend().synchronize(stream); }
  bool run(Stream stream, const kernels::KernelCall& call) override {
    return inner_.backend().run(stream, call);
  }

 private:
  template <class Key>
  void pass_on() {
    add_kernel<Key>([this](Stream /*stream*/, const Key& original) {
      Key key = original;
      kernels::Operands operands;
      key.visit(operands);
      const std::deque<ExactBuffer> buffers = move_to_exact_buffers(operands.entries());
      kernels::launch(inner_, key);
      for (const ExactBuffer& buffer : buffers) buffer.finish(Key::kName);
    });
  }

  Device inner_;
};

Tensor copy_with_layout(const Tensor& tensor, Device device) {
  if (!tensor.defined()) return tensor;
  const int64_t offset = tensor.storage_offset();
  const Tensor memory =
      tensor.detach().as_strided({offset + extent(tensor.sizes(), tensor.strides())}, {1}, 0);
  const Tensor copy = memory.clone().to(device).as_strided(tensor.sizes(), tensor.strides(), offset).detach();
  return copy.requires_grad_(tensor.requires_grad());
}

Tensors results_on(Device device, const Tensors& originals,
                   const std::function<Tensors(const Tensors&)>& op) {
  Tensors inputs, leaves, differentiable;
  for (const Tensor& original : originals) {
    const Tensor& input = inputs.emplace_back(copy_with_layout(original, device));
    if (input.defined() && input.requires_grad()) leaves.push_back(input);
  }
  const RandomScope scope{7, 3, 5};
  Tensors results = op(inputs);
  autograd::GradOptions options{.allow_unused = true};
  for (const Tensor& result : results) {
    if (leaves.empty() || !result.requires_grad()) continue;
    differentiable.push_back(result);
    options.grad_outputs.push_back(sample(result.sizes(), result.dtype()).to(device));
  }
  if (!differentiable.empty()) {
    for (const Tensor& grad : autograd::grad(differentiable, leaves, options)) {
      if (grad.defined()) results.push_back(grad);
    }
  }
  for (Tensor& result : results) result = result.detach().cpu();
  return results;
}

double rounding_allowance(DType dtype) {
  if (kernels::is_half(dtype)) return dtype == DType::BFloat16 ? 0x1p-6 : 0x1p-9;
  return dtype == DType::Float32 ? 2e-5 : 1e-12;
}

testing::AssertionResult agree(const Tensor& actual, const Tensor& expected, double slack) {
  if (actual.dtype() != expected.dtype())
    return testing::AssertionFailure() << actual.dtype() << ", and not " << expected.dtype();
  if (is_floating(expected.dtype()))
    return near(actual, expected, slack * rounding_allowance(expected.dtype()));
  if (actual.sizes() == expected.sizes() && actual.to_vector<int64_t>() == expected.to_vector<int64_t>())
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << actual << ", and not " << expected;
}

}  // namespace

Device emulated_device() {
  static const Device device = [] {
    kernels::allow_fallbacks(false);
    kernels::register_backend(std::make_unique<KernelBackend>());
    kernels::register_backend(
        std::make_unique<EmulatedBackend>(Device{"emulated_kernels"}, kernels::cuda::DeviceKeys{}));
    return Device{"emulated"};
  }();
  return device;
}

Tensor sample(const Shape& sizes, DType dtype) {
  if (is_floating(dtype)) return randn(sizes, kFloat64).to(dtype);
  return randint(dtype == DType::Bool ? 0 : -9, dtype == DType::Bool ? 2 : 10, sizes).to(dtype);
}

Tensor leaf(const Shape& sizes, DType dtype) { return sample(sizes, dtype).requires_grad_(); }

Tensor misaligned(const Tensor& tensor) {
  const Tensor copy = zeros({tensor.numel() + 1}, tensor.options()).slice(0, 1).view(tensor.sizes());
  return copy.copy_(tensor.detach()).detach().requires_grad_(tensor.requires_grad());
}

Tensor scattered(const Tensor& tensor) {
  Shape strides;
  int64_t stride = 2;
  for (const int64_t size : tensor.sizes()) strides.push_back(std::exchange(stride, stride * size + 1));
  const Tensor copy = zeros({stride + 3}, tensor.options()).as_strided(tensor.sizes(), strides, 3);
  return copy.copy_(tensor.detach()).detach().requires_grad_(tensor.requires_grad());
}

testing::AssertionResult matches_cpu(const Tensors& inputs, const std::function<Tensors(const Tensors&)>& op,
                                     double slack) {
  const Tensors expected = results_on(Device{}, inputs, op);
  emulation::set_order(emulation::Order::Forward);
  const Tensors forward = results_on(emulated_device(), inputs, op);
  emulation::set_order(emulation::Order::Reverse);
  const Tensors reverse = results_on(emulated_device(), inputs, op);
  if (expected.empty() || forward.size() != expected.size()) {
    return testing::AssertionFailure()
           << forward.size() << " results, and " << expected.size() << " on the CPU";
  }
  for (size_t i = 0; i < expected.size(); ++i) {
    if (auto result = agree(forward[i], expected[i], slack); !result)
      return result << "\nin result " << i << ", against the CPU";
    if (auto result = agree(reverse[i], forward[i], 0); !result)
      return result << "\nin result " << i << ", reverse against forward";
  }
  return testing::AssertionSuccess();
}

}  // namespace lockstep::test

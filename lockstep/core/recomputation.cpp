#include "lockstep/core/recomputation.h"

#include <utility>

#include "lockstep/kernels/check.h"

namespace lockstep::autograd {
namespace {

thread_local Recomputation* active_recomputation = nullptr;

}  // namespace

Recomputation::Recomputation(Segment segment, TensorList inputs)
    : segment_(std::move(segment)), random_(RandomStream::current()) {
  for (const Tensor& input : inputs) {
    inputs_.emplace_back(input);
    inputs_require_grad_.push_back(input.defined() && input.requires_grad());
  }
}

Recomputation* Recomputation::active() { return active_recomputation; }

Tensor Recomputation::run(const std::vector<Tensor>& inputs) {
  struct Restore {
    ~Restore() { active_recomputation = outer; }
    Recomputation* outer;
  } const restore{std::exchange(active_recomputation, this)};
  return segment_(inputs);
}

Tensor Recomputation::run_first(TensorList inputs) {
  Tensor output = run({inputs.begin(), inputs.end()});
  first_run_ = false;
  return output;
}

void Recomputation::intercept(Saved& saved) {
  if (!first_run_) return saved_again_.push_back(saved);
  saved.storage_.reset();
  saved.recomputation_ = shared_from_this();
  saved.index_ = saved_sizes_.size();
  saved_sizes_.push_back(saved.layout_.sizes);
}

void Recomputation::watch(const Tensor& tensor) {
  const std::shared_ptr<Storage>& storage = TensorImpl::of(tensor).storage;
  if (first_run_) watched_.emplace_back(storage, storage->version());
}

void Recomputation::run_again() {
  for (const auto& [watched, version] : watched_) {
    const std::shared_ptr<Storage> storage = watched.lock();
    LOCKSTEP_CHECK(
        !storage || storage->version() == version,
        "checkpoint: a weight of the segment was written to or moved after the forward pass, so it "
        "cannot be recomputed. Run backward first.");
  }
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    inputs.push_back(inputs_[i].unpack("checkpoint"));
    if (inputs_require_grad_[i]) inputs.back().requires_grad_();
  }

  const GradModeGuard grad_mode{true};
  const RandomStream::Replay replay{random_};
  saved_again_.clear();
  run(inputs);
  bool same = saved_again_.size() == saved_sizes_.size();
  for (size_t i = 0; same && i < saved_sizes_.size(); ++i)
    same = saved_again_[i].layout_.sizes == saved_sizes_[i];
  if (!same) saved_again_.clear();
  LOCKSTEP_CHECK(same,
                 "checkpoint: the segment ran other ops the second time. It must depend on its inputs and "
                 "weights alone.");
}

Tensor Recomputation::recomputed(const char* op, size_t index) {
  if (saved_again_.size() != saved_sizes_.size()) run_again();
  return saved_again_[index].unpack(op);
}

Tensor checkpoint(std::function<Tensor(const std::vector<Tensor>&)> segment, TensorList inputs) {
  if (!is_grad_enabled()) return segment({inputs.begin(), inputs.end()});
  return std::make_shared<Recomputation>(std::move(segment), inputs)->run_first(inputs);
}

}  // namespace lockstep::autograd

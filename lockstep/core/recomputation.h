#pragma once

#include "lockstep/core/graph.h"
#include "lockstep/core/random_stream.h"

namespace lockstep::autograd {

/// One call of autograd::checkpoint: what it takes to make its saved tensors again.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  using Segment = std::function<Tensor(const std::vector<Tensor>&)>;

  Recomputation(Segment segment, TensorList inputs);

  /// The one whose segment this thread is running, or null.
  static Recomputation* active();

  Tensor run_first(TensorList inputs);
  /// Takes `saved` over: drops its memory in the first run, and collects it in the second.
  void intercept(Saved& saved);
  /// Notes a tensor that must be unchanged for the second run to equal the first.
  void watch(const Tensor& tensor);
  Tensor recomputed(const char* op, size_t index);

 private:
  Tensor run(const std::vector<Tensor>& inputs);
  void run_again();

  Segment segment_;
  std::vector<Saved> inputs_;
  std::vector<bool> inputs_require_grad_;
  RandomStream random_;
  std::vector<std::pair<std::weak_ptr<Storage>, uint64_t>> watched_;
  std::vector<Shape> saved_sizes_;
  std::vector<Saved> saved_again_;
  bool first_run_ = true;
};

}  // namespace lockstep::autograd

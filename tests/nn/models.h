#pragma once

#include "lockstep/lockstep.h"
#include "tests/support/support.h"

namespace lockstep::test {

/// One weight under three names, and a buffer of each kind.
struct Shared {
  nn::Parameter matrix{tensor({1., 2., 3., 4.}).view({2, 2})};
  nn::Parameter columns{matrix.detach().t()};
  nn::Parameter tied;
  nn::Buffer count{tensor({7})};
  nn::Buffer mask{sparse_coo_tensor(tensor({1}).view({1, 1}), tensor({5.}), {3})};

  Shared() { nn::tie(tied, matrix); }
  void visit(nn::Visitor& v) {
    v("matrix", matrix);
    v("columns", columns);
    v("tied", tied);
    v("count", count);
    v("mask", mask);
  }
};

struct TwoWeights {
  nn::Parameter a{ones({2})}, b{ones({2})};

  void visit(nn::Visitor& v) {
    v("a", a);
    v("b", b);
  }
};

inline TwoWeights weights_over(const Tensor& a, const Tensor& b) {
  return {nn::Parameter{a}, nn::Parameter{b}};
}

inline testing::AssertionResult keeps_its_sharing(const Shared& model) {
  if (!model.tied.is_same(model.matrix)) return testing::AssertionFailure() << "the tie is lost";
  model.matrix.data() += 1;
  const testing::AssertionResult aliased = near(model.columns.t(), model.matrix);
  model.matrix.data() -= 1;
  return aliased;
}

}  // namespace lockstep::test

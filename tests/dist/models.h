#pragma once

#include "tests/dist/ranks.h"

namespace lockstep::test {

struct TwoScalars {
  nn::Parameter a{ones({1})}, b{ones({1})};

  void visit(nn::Visitor& v) {
    v("a", a);
    v("b", b);
  }
};

/// Its table is large enough to be reduced in place, and its other weights are coalesced.
struct TableModel {
  static constexpr int64_t kIds = 4200, kWidth = 16;

  nn::Embedding table;
  nn::Linear hidden{kWidth, 7}, head{7, 1};
  double drop = 0;

  explicit TableModel(uint64_t seed, bool sparse = false)
      : table((manual_seed(seed), kIds), kWidth, {.sparse = sparse}) {}
  void visit(nn::Visitor& v) {
    v("table", table);
    v("hidden", hidden);
    v("head", head);
  }
  /// The mean over some samples of the batch of `step`; NaN if there are none.
  Tensor loss(dist::Range samples, int64_t step = 0) const {
    const RandomScope scope{1, step, samples.begin};
    const Tensor ids =
        ((arange(samples.begin, samples.end) % 5 + step) * 977 % kIds).to(table.weight.device());
    return (head(dropout(hidden(table(ids)).tanh(), drop)) - 1).square().mean();
  }
};

inline dist::Range my_part_of(int64_t batch) { return dist::part_of(batch, world().size(), world().rank()); }

/// Every parameter has the same gradient on all ranks, near that of its namesake in `expected`.
inline void expect_gradients_of(nn::ModuleRef expected, nn::ModuleRef actual, double tolerance = 1e-5) {
  const nn::NamedTensors references = nn::parameters(expected);
  for (const auto& [name, parameter] : nn::parameters(actual)) {
    const Tensor reference = references.at(name).grad();
    EXPECT_EQ(parameter.grad().defined(), reference.defined()) << name;
    if (!reference.defined()) continue;
    EXPECT_TRUE(near(parameter.grad().to_dense().cpu(), reference.to_dense().cpu(), tolerance)) << name;
    EXPECT_TRUE(same_on_all_ranks(parameter.grad())) << name;
  }
}

}  // namespace lockstep::test

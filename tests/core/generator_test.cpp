#include "lockstep/core/ops/sampling.h"
#include "lockstep/core/random.h"
#include "tests/support/support.h"

namespace lockstep::test {

TEST(Generator, RepeatsFromASeedOrASavedState) {
  manual_seed(5);
  const Values first = values_of(rand({4}));
  const RandomState saved = get_rng_state();
  const Values second = values_of(rand({4}));
  EXPECT_NE(first, second);

  manual_seed(5);
  EXPECT_EQ(values_of(rand({4}, {.device = Device{"sim"}})), first);
  manual_seed(5);
  EXPECT_EQ(values_of(rand_like(zeros({4}).view_as(zeros({2, 2})))), first);
  manual_seed(6);
  EXPECT_NE(values_of(rand({4})), first);
  set_rng_state(saved);
  EXPECT_EQ(values_of(rand({4})), second);
}

TEST(Generator, AScopeDependsOnItsSeedAndStepAlone) {
  const auto draw = [](uint64_t seed, int64_t step) {
    const RandomScope scope{seed, step};
    return values_of(rand({4}));
  };
  const uint64_t draws = get_rng_state().draws;
  EXPECT_EQ(draw(1, 2), draw(1, 2));
  EXPECT_NE(draw(1, 2), draw(1, 3));
  EXPECT_NE(draw(1, 2), draw(2, 1));
  EXPECT_EQ(get_rng_state().draws, draws);
}

}  // namespace lockstep::test

#include "lockstep/core/autograd.h"
#include "lockstep/core/ops/arithmetic.h"
#include "lockstep/core/ops/foreach.h"
#include "lockstep/core/random.h"
#include "tests/support/support.h"

namespace lockstep::test {

LOCKSTEP_DEVICE_SUITE(InPlace);

TEST_P(InPlace, WritesThroughViewsAreDifferentiated) {
  using Program = std::function<Tensor(const Tensor&, const Tensor&)>;
  const std::vector<std::pair<const char*, Program>> programs{
      {"a row", [](const Tensor& x, const Tensor& v) { return x[1].mul_(v), x; }},
      {"a view of a view",
       [](const Tensor& x, const Tensor& v) { return x.t()[2].slice(0, 1).add_(v.slice(0, 1)), x; }},
      {"read through an older sibling",
       [](const Tensor& x, const Tensor& v) {
         Tensor column = x.select(1, 0);
         x[0].mul_(v);
         return column;
       }},
      {"the base under its view",
       [](const Tensor& x, const Tensor& v) {
         Tensor rows = x.slice(0, 0, 3, 2).unsqueeze(0).expand({2, 2, 3});
         x.mul_(v);
         return rows;
       }},
      {"a piece of a split",
       [](const Tensor& x, const Tensor& v) {
         const std::vector<Tensor> rows = x.unbind();
         rows[0].mul_(rows[2]).sub_(v);
         return rows[0] * rows[1] + x;
       }},
      {"itself", [](const Tensor& x, const Tensor&) { return x.mul_(x).add_(x.t()); }},
      {"a constant base",
       [](const Tensor& x, const Tensor& v) {
         Tensor out = zeros_like(x);
         Tensor flat = out.view({9});
         out.select(1, 1).copy_(v * v);
         return flat;
       }},
      {"a fill", [](const Tensor& x, const Tensor&) { return x.as_strided({3}, {4}).zero_(), x; }},
      {"a transposed base",
       [](const Tensor& x, const Tensor& v) {
         Tensor row = x[0];
         x.transpose_(0, 1);
         x[1].mul_(v);
         return row + x;
       }},
      {"overlapping windows",
       [](const Tensor& x, const Tensor& v) {
         return x.mul_(v).as_strided({4, 3}, {2, 1});
       }},
  };
  const TensorOptions options{DType::Float64, device(), true};
  for (const auto& entry : programs) {
    const auto run = [&](const std::vector<Tensor>& in) { return entry.second(in[0].clone(), in[1]); };
    EXPECT_NO_THROW(autograd::gradcheck(run, {randn({3, 3}, options), randn({3}, options)})) << entry.first;
  }
}

TEST_P(InPlace, ALeafIsWrittenOnlyUnderNoGrad) {
  const Tensor x = ones({2}, {.device = device(), .requires_grad = true});
  EXPECT_TRUE(refuses([&] { x += 1; }, {"leaf", "NoGradGuard"}));
  EXPECT_TRUE(refuses([&] { x[0].zero_(); }, {"leaf", "NoGradGuard"}));
  EXPECT_EQ(values_of(x), (Values{1, 1}));
}

TEST_P(InPlace, ANoGradViewIsReadFreelyAndWrittenOnlyUnderNoGrad) {
  const Tensor base = ones({2, 2}, {.device = device(), .requires_grad = true}) * 2;
  const Tensor plain = zeros({2}, {.device = device()});
  Tensor view, plain_view;
  {
    const NoGradGuard no_grad;
    view = base.slice(0, 0, 1);
    view += 1;
    plain_view = plain.view({2});
  }
  EXPECT_FALSE(view.requires_grad() || view[0].requires_grad() || (view * 2).requires_grad());
  EXPECT_EQ(view.transpose_(0, 1).sizes(), (Shape{2, 1}));
  EXPECT_TRUE(refuses([&] { view += 1; }, {"no-grad"}));
  EXPECT_TRUE(refuses([&] { view[0].zero_(); }, {"no-grad"}));
  EXPECT_TRUE(refuses([&] { plain_view.copy_(base[0]); }, {"no-grad"}));
  plain_view += 1;
  EXPECT_EQ(values_of(base), (Values{3, 3, 2, 2}));
  EXPECT_EQ(values_of(plain), (Values{1, 1}));
}

TEST_P(InPlace, ElementsOfAParameterCanBeUpdatedAndPrintedInALoop) {
  const Tensor weight = tensor({1., 2., 3.}, {.device = device(), .requires_grad = true});
  (weight * weight).sum().backward();
  std::vector<Tensor> elements;
  for (int64_t i = 0; i < 3; ++i) {
    const NoGradGuard no_grad;
    elements.push_back(weight[i].sub_(weight.grad()[i], 0.25));
  }
  EXPECT_TRUE(to_string(elements[1]).starts_with("tensor(1."));
  EXPECT_EQ(values_of(weight), (Values{0.5, 1, 1.5}));
}

TEST_P(InPlace, AnOptimizerMayKeepViewsOfParameters) {
  const Tensor weight = ones({4, 2}, {.device = device(), .requires_grad = true});
  for (const bool made_with_grad : {false, true}) {
    std::vector<Tensor> blocks;
    {
      const GradModeGuard grad_mode{made_with_grad};
      blocks = weight.split(1);
    }
    for (int step = 0; step < 2; ++step) {
      weight.set_grad({});
      (weight * weight).sum().backward();
      {
        const NoGradGuard no_grad;
        foreach_add_(blocks, weight.grad().split(1), -0.25);
      }
      EXPECT_EQ(to_string(blocks[3]).find("unreadable"), std::string::npos);
    }
  }
  EXPECT_EQ(values_of(weight), Values(8, 0.0625));
}

TEST(OrphanedView, RefusesADifferentiableWrite) {
  const Tensor base = zeros({2});
  const Tensor view = base[0];
  base.set_data(ones({2}));
  EXPECT_TRUE(refuses([&] { view.copy_(ones({}, {.requires_grad = true})); }, {"other memory"}));
}

}  // namespace lockstep::test

#include "tests/gpu/on_gpu.h"
#include "tests/gpu/workloads.h"

namespace lockstep::test {
namespace {

void expect_one_wait_per_step(Device device) {
  for (const std::string& model : kWorkloads) {
    for (const char* precision : {"fp32", "bf16"}) {
      const TrainingStep step = training_step({.model = model, .precision = precision}, device);
      step();
      EXPECT_EQ(waits_for_device(step), 1U) << model << " in " << precision;
    }
  }
}

}  // namespace

class GpuTraining : public OnGpu {};

TEST(SimTraining, StepWaitsOnlyToReadItsLoss) { expect_one_wait_per_step(Device{"sim"}); }

TEST_F(GpuTraining, StepWaitsOnlyToReadItsLoss) { expect_one_wait_per_step(gpu()); }

TEST_F(GpuTraining, LossesFollowTheCpusAndRepeatExactly) {
  for (const std::string& model : kWorkloads) {
    for (const std::string precision : {"fp32", "bf16"}) {
      SCOPED_TRACE(testing::Message{} << model << " in " << precision);
      const train::TrainConfig config{.model = model, .precision = precision};
      const Values losses = losses_of(training_step(config, gpu()));
      EXPECT_TRUE(near(tensor(losses, kFloat64), losses_of(training_step(config, Device{})),
                       precision == "fp32" ? 1e-4 : 1e-2));
      EXPECT_EQ(losses_of(training_step(config, gpu())), losses);
    }
  }
}

}  // namespace lockstep::test

#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "lockstep/core/factories.h"
#include "lockstep/core/tensor.h"

namespace lockstep::test {

using Values = std::vector<double>;

inline constexpr TensorOptions kFloat64{.dtype = DType::Float64};

Values values_of(const Tensor& tensor);

/// Whether each element is within `tolerance * max(1, |expected|)`. NaN matches NaN.
testing::AssertionResult near(const Tensor& actual, const Values& expected, double tolerance = 1e-6);
/// The sizes must match too.
testing::AssertionResult near(const Tensor& actual, const Tensor& expected, double tolerance = 1e-6);

/// Whether `action` throws an Error whose message has all of `parts`.
testing::AssertionResult refuses(const std::function<void()>& action,
                                 std::initializer_list<std::string> parts);

/// The path of a file under tests/fixtures.
std::string fixture(const std::string& name);

/// A new folder, removed with its contents on destruction.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

std::string read_file(const std::string& path);
void write_file(const std::string& path, const std::string& bytes);

/// A suite whose tests run once on each kind of device. Declare one with LOCKSTEP_DEVICE_SUITE, and use
/// TEST_P.
class OnEachDevice : public testing::TestWithParam<const char*> {
 protected:
  static Device device() { return Device{GetParam()}; }
};

}  // namespace lockstep::test

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define LOCKSTEP_DEVICE_SUITE(Suite)                               \
  class Suite : public ::lockstep::test::OnEachDevice {};          \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("cpu", "sim"), \
                           [](const auto& test) { return std::string{test.param}; })
// NOLINTEND(bugprone-macro-parentheses)

#include "tests/support/support.h"

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace lockstep::test {

Values values_of(const Tensor& tensor) { return tensor.to_vector<double>(); }

testing::AssertionResult near(const Tensor& actual, const Values& expected, double tolerance) {
  if (!actual.defined()) return testing::AssertionFailure() << "the tensor is undefined";
  const Values values = values_of(actual);
  if (values.size() != expected.size()) {
    return testing::AssertionFailure() << values.size() << " elements, and not " << expected.size();
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const double got = values[i], want = expected[i];
    if (got == want || (std::isnan(got) && std::isnan(want))) continue;
    if (std::isfinite(want) && std::abs(got - want) <= tolerance * std::max(1.0, std::abs(want))) continue;
    return testing::AssertionFailure()
           << "element " << i << " is " << got << ", and not " << want << ", in " << actual;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult near(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.defined() && actual.sizes() != expected.sizes()) {
    return testing::AssertionFailure() << "sizes " << actual.sizes() << ", and not " << expected.sizes();
  }
  return near(actual, values_of(expected), tolerance);
}

testing::AssertionResult refuses(const std::function<void()>& action,
                                 std::initializer_list<std::string> parts) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string& part : parts) {
      if (message.find(part) == std::string::npos) {
        return testing::AssertionFailure() << '"' << part << "\" is not in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

std::string fixture(const std::string& name) { return LOCKSTEP_FIXTURES "/" + name; }

TempDir::TempDir() : path_(std::filesystem::temp_directory_path() / "lockstep-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string read_file(const std::string& path) {
  std::ifstream file{path, std::ios::binary};
  if (!file) throw std::runtime_error("cannot read " + path);
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

void write_file(const std::string& path, const std::string& bytes) {
  std::ofstream file{path, std::ios::binary};
  if (!(file << bytes << std::flush)) throw std::runtime_error("cannot write " + path);
}

}  // namespace lockstep::test

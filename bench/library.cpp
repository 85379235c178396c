// Prints the seconds that one task takes. bench/peer.py has the same tasks in PyTorch.
//   bench_library bilstm|tiny-op|multiply-add
#include <omp.h>

#include <algorithm>
#include <cstdio>
#include <string_view>
#include <vector>

#include "lockstep/lockstep.h"

namespace {

using namespace lockstep;

double median_seconds(const std::function<void()>& task) {
  // A few milliseconds on a shared machine are either all quiet or all noisy.
  constexpr double kLeastSeconds = 0.25;
  constexpr size_t kLeastRuns = 21;
  std::vector<double> seconds;
  for (const double end = omp_get_wtime() + kLeastSeconds;
       seconds.size() < kLeastRuns || omp_get_wtime() < end;) {
    const double start = omp_get_wtime();
    task();
    seconds.push_back(omp_get_wtime() - start);
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[seconds.size() / 2];
}

double bidirectional_lstm() {
  const NoGradGuard no_grad;
  const nn::LSTM lstm{300, 1024, {.batch_first = true, .bidirectional = true}};
  const Tensor x = rand({4, 52, 300});
  return median_seconds([&] { lstm(x); });
}

double tiny_op() {
  constexpr int kChain = 1000;
  const Tensor x = ones({4}, {.requires_grad = true});
  const auto chain = [&] {
    Tensor y = x;
    for (int link = 0; link < kChain; ++link) y = y * 1.0001;
    y.sum().backward();
  };
  return median_seconds(chain) / kChain;
}

/// Per floating-point operation, when every thread does nothing but independent multiply-adds in its widest
/// registers.
double multiply_add() {
  using Lanes = float __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
  constexpr int kInFlight = 12, kRepeats = 5'000'000;
  volatile float opaque = 0.5F, kept = 0;
  const double seconds = median_seconds([&] {
#pragma omp parallel
    {
      const Lanes half = Lanes{} + opaque;
      Lanes sums[kInFlight];
#pragma GCC unroll kInFlight
      for (Lanes& sum : sums) sum = Lanes{} + opaque;
      for (int repeat = 0; repeat < kRepeats; ++repeat) {
#pragma GCC unroll kInFlight
        for (Lanes& sum : sums) sum = sum * half + half;
      }
      Lanes total{};
#pragma GCC unroll kInFlight
      for (const Lanes& sum : sums) total += sum;
#pragma omp critical
      for (size_t lane = 0; lane < sizeof(Lanes) / sizeof(float); ++lane) kept = total[lane];
    }
  });
  return seconds / (2.0 * kInFlight * kRepeats * omp_get_max_threads() * sizeof(Lanes) / sizeof(float));
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view task = argc == 2 ? argv[1] : "";
  const auto measure = task == "bilstm"         ? bidirectional_lstm
                       : task == "tiny-op"      ? tiny_op
                       : task == "multiply-add" ? multiply_add
                                                : nullptr;
  if (measure == nullptr) {
    std::fputs("usage: bench_library bilstm|tiny-op|multiply-add\n", stderr);
    return 2;
  }
  std::printf("%.6g\n", measure());
}

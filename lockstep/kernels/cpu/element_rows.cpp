// The definition of each elementwise op, one element at a time.
#include "lockstep/kernels/cpu/element_rows.h"

#include <cmath>
#include <numbers>

#include "lockstep/kernels/check.h"
#include "lockstep/kernels/cpu/elements.h"

namespace lockstep::kernels::cpu {
namespace {

template <class T>
struct ElementValues {
  T a, b, c, alpha, beta;
};

template <class T, class Formula>
void apply_element_formula(const ElementRow<T>& row) {
  const ElementRow<T> r = row;
  for (int64_t i = 0; i < r.count; ++i) {
    r.out[i] = static_cast<T>(Formula{}(ElementValues<T>{r.a[i], r.b[i], r.c[i], r.alpha, r.beta}));
  }
}

// Converts to the loop over a formula, which is a lambda without captures.
template <class T>
struct FormulaLoop {
  FormulaLoop() = default;
  template <class Formula>
  FormulaLoop(Formula /*formula*/) : loop(apply_element_formula<T, Formula>) {}

  ElementLoop<T> loop = nullptr;
};

template <class T>
T larger_or_nan(T a, T b) {
  return a < b || std::isnan(b) ? b : a;
}

template <class T>
T smaller_or_nan(T a, T b) {
  return b < a || std::isnan(b) ? b : a;
}

template <class T>
T truncated_remainder(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    LOCKSTEP_CHECK(b != 0,
                   "integer division: {} is divided by zero. Convert to a floating dtype for inf or NaN.", a);
    return b == -1 ? 0 : a % b;  // the lowest integer % -1 traps
  } else {
    return std::fmod(a, b);
  }
}

template <class T>
T floored_remainder(T a, T b) {
  const T rest = truncated_remainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
T floored_quotient(T a, T b) {
  const T rest = truncated_remainder(a, b);
  const T correction = rest != 0 && (rest < 0) != (b < 0) ? 1 : 0;
  if constexpr (std::is_integral_v<T>) {
    return b == -1 ? wrapping_mul(a, b) : a / b - correction;
  } else {
    // floor(a / b) would be one too many when the quotient rounds up to a whole number.
    return b == 0 ? a / b : std::nearbyint((a - rest) / b) - correction;
  }
}

template <class T>
T raised_to(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    T result = 1;
    for (auto bits = static_cast<uint64_t>(exponent); bits != 0;
         bits >>= 1, base = wrapping_mul(base, base)) {
      if (bits & 1) result = wrapping_mul(result, base);
    }
    return result;
  } else {
    return std::pow(base, exponent);
  }
}

template <class T>
T logistic_of(T x) {
  return 1 / (1 + std::exp(-x));
}

template <class T>
T normal_cdf_of(T x) {
  return std::erfc(-x / std::numbers::sqrt2_v<T>) / 2;
}

// 0.5 * (1 + tanh(u)) is logistic(2u), so these are twice the usual coefficients of x and x^3 in u.
constexpr double kGeluLinearTerm = 1.5957691216057308, kGeluCubicTerm = kGeluLinearTerm * 0.044715;

template <class T>
T gelu_tanh_gate(T x) {
  return logistic_of(x * (T(kGeluLinearTerm) + T(kGeluCubicTerm) * x * x));
}

template <class T>
FormulaLoop<T> formula_for_any_number(ElementOp op) {
  using E = ElementValues<T>;
  using enum ElementOp;
  // clang-format off
  switch (op) {
    case Add: return [](E e) { return wrapping_add(e.a, wrapping_mul(e.alpha, e.b)); };
    case Mul: return [](E e) { return wrapping_mul(e.a, e.b); };
    case FloorDivide: return [](E e) { return floored_quotient(e.a, e.b); };
    case Remainder: return [](E e) { return floored_remainder(e.a, e.b); };
    case Fmod: return [](E e) { return truncated_remainder(e.a, e.b); };
    case Pow: return [](E e) { return raised_to(e.a, e.b); };
    case Neg: return [](E e) { return wrapping_mul(e.a, T{-1}); };
    case Abs: return [](E e) { return std::signbit(e.a) ? wrapping_mul(e.a, T{-1}) : e.a; };
    case Sign: return [](E e) { return (e.a > 0) - (e.a < 0); };
    case Relu: return [](E e) { return larger_or_nan(e.a, T{0}); };
    case Maximum: return [](E e) { return larger_or_nan(e.a, e.b); };
    case Minimum: return [](E e) { return smaller_or_nan(e.a, e.b); };
    case Clamp: return [](E e) { return smaller_or_nan(larger_or_nan(e.a, e.b), e.c); };
    case Where: return [](E e) { return e.a != 0 ? e.b : e.c; };
    case AddMul: return [](E e) { return wrapping_add(e.a, wrapping_mul(wrapping_mul(e.alpha, e.b), e.c)); };
    case Equal: return [](E e) { return e.a == e.b; };
    case NotEqual: return [](E e) { return e.a != e.b; };
    case Less: return [](E e) { return e.a < e.b; };
    case LessOrEqual: return [](E e) { return e.a <= e.b; };
    case And: return [](E e) { return e.a != 0 && e.b != 0; };
    case Or: return [](E e) { return e.a != 0 || e.b != 0; };
    case Xor: return [](E e) { return (e.a != 0) != (e.b != 0); };
    default: return {};
  }
  // clang-format on
}

template <class T>
FormulaLoop<T> formula_for_reals(ElementOp op) {
  using E = ElementValues<T>;
  using enum ElementOp;
  // clang-format off
  switch (op) {
    case Div: return [](E e) { return e.a / e.b; };
    case AddDiv: return [](E e) { return e.a + e.alpha * e.b / e.c; };
    // Starting from the nearer end makes both ends exact.
    case Lerp: return [](E e) { return e.c < T{0.5} ? e.a + e.c * (e.b - e.a) : e.b + (e.c - 1) * (e.b - e.a); };
    case Sqrt: return [](E e) { return std::sqrt(e.a); };
    case Rsqrt: return [](E e) { return 1 / std::sqrt(e.a); };
    case Exp: return [](E e) { return std::exp(e.a); };
    case Expm1: return [](E e) { return std::expm1(e.a); };
    case Log: return [](E e) { return std::log(e.a); };
    case Log1p: return [](E e) { return std::log1p(e.a); };
    case Log2: return [](E e) { return std::log2(e.a); };
    case Log10: return [](E e) { return std::log10(e.a); };
    case Erf: return [](E e) { return std::erf(e.a); };
    case Sin: return [](E e) { return std::sin(e.a); };
    case Cos: return [](E e) { return std::cos(e.a); };
    case Tan: return [](E e) { return std::tan(e.a); };
    case Asin: return [](E e) { return std::asin(e.a); };
    case Acos: return [](E e) { return std::acos(e.a); };
    case Atan: return [](E e) { return std::atan(e.a); };
    case Atan2: return [](E e) { return std::atan2(e.a, e.b); };
    case Sinh: return [](E e) { return std::sinh(e.a); };
    case Cosh: return [](E e) { return std::cosh(e.a); };
    case Floor: return [](E e) { return std::floor(e.a); };
    case Ceil: return [](E e) { return std::ceil(e.a); };
    case Round: return [](E e) { return std::nearbyint(e.a); };
    case Trunc: return [](E e) { return std::trunc(e.a); };

    case Sigmoid: return [](E e) { return logistic_of(e.a); };
    case SigmoidGrad: return [](E e) { return e.a * e.b * (1 - e.b); };
    case Tanh: return [](E e) { return std::tanh(e.a); };
    case TanhGrad: return [](E e) { return e.a * (1 - e.b * e.b); };
    case ReluGrad: return [](E e) { return e.b <= 0 ? 0 : e.a; };
    case LeakyRelu: return [](E e) { return e.a > 0 ? e.a : e.alpha * e.a; };
    case LeakyReluGrad: return [](E e) { return e.b > 0 ? e.a : e.alpha * e.a; };
    case Elu: return [](E e) { return e.a > 0 ? e.a : e.alpha * std::expm1(e.a); };
    case EluGrad: return [](E e) { return e.b > 0 ? e.a : e.a * e.alpha * std::exp(e.b); };
    case Softplus: return [](E e) {
      return e.alpha * e.a > e.beta ? e.a : std::log1p(std::exp(e.alpha * e.a)) / e.alpha;
    };
    case SoftplusGrad: return [](E e) { return e.alpha * e.b > e.beta ? e.a : e.a * logistic_of(e.alpha * e.b); };
    case Silu: return [](E e) { return e.a * logistic_of(e.a); };
    case SiluGrad: return [](E e) {
      const T gate = logistic_of(e.b);
      return e.a * gate * (1 + e.b * (1 - gate));
    };
    case Gelu: return [](E e) { return e.a * normal_cdf_of(e.a); };
    case GeluGrad: return [](E e) {
      const T density = std::exp(-e.b * e.b / 2) * std::numbers::inv_sqrtpi_v<T> / std::numbers::sqrt2_v<T>;
      return e.a * (normal_cdf_of(e.b) + e.b * density);
    };
    case GeluTanh: return [](E e) { return e.a * gelu_tanh_gate(e.a); };
    case GeluTanhGrad: return [](E e) {
      const T gate = gelu_tanh_gate(e.b), slope = T(kGeluLinearTerm) + T(3 * kGeluCubicTerm) * e.b * e.b;
      return e.a * gate * (1 + e.b * (1 - gate) * slope);
    };
    default: return formula_for_any_number<T>(op);
  }
  // clang-format on
}

}  // namespace

template <class T>
ElementLoop<T> plain_element_loop(ElementOp op) {
  if constexpr (std::is_integral_v<T>) {
    return formula_for_any_number<T>(op).loop;
  } else {
    return formula_for_reals<T>(op).loop;
  }
}

template ElementLoop<int64_t> plain_element_loop(ElementOp);
template ElementLoop<float> plain_element_loop(ElementOp);
template ElementLoop<double> plain_element_loop(ElementOp);

}  // namespace lockstep::kernels::cpu

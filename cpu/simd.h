// Vectors of the width that this file is being compiled for, on the compiler's vector extensions.
// Everything is in the instruction set's own namespace, and no template of the standard library
// is instantiated: the linker would be free to give its AVX-512 copy to every caller.
#pragma once

#include <cstdint>
#include <cstring>

#include "common/params.h"

#define JSA_UNROLL _Pragma("GCC unroll 16")
#define JSA_ONE_COPY __attribute__((noinline))

namespace jsa::cpu::JSA_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

template <typename Real>
struct Simd;

template <>
struct Simd<float> {
  using Integer = int32_t;
  typedef float Vector __attribute__((vector_size(kVectorBytes), may_alias));
  typedef int32_t Integers __attribute__((vector_size(kVectorBytes)));
  static constexpr int kMantissaBits = 23, kExponentBias = 127, kExpTerms = 7;
};

template <>
struct Simd<double> {
  using Integer = int64_t;
  typedef double Vector __attribute__((vector_size(kVectorBytes), may_alias));
  typedef int64_t Integers __attribute__((vector_size(kVectorBytes)));
  static constexpr int kMantissaBits = 52, kExponentBias = 1023, kExpTerms = 13;
};

template <typename Real>
using Vector = typename Simd<Real>::Vector;

template <typename Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);

constexpr double kLog2E = 1.4426950408889634;
constexpr float kInfinity = __builtin_inff();

template <typename Real>
JSA_INLINE Vector<Real> splat(Real x) {
  return x - Vector<Real>{};
}

// `pointer` must be aligned to a vector.
template <typename Real>
JSA_INLINE Vector<Real>& vector_at(Real* pointer) {
  return *reinterpret_cast<Vector<Real>*>(pointer);
}

template <typename Real>
JSA_INLINE Vector<Real> vector_at(const Real* pointer) {
  return *reinterpret_cast<const Vector<Real>*>(pointer);
}

// The Taylor series of 2^x, which on [-1/2, 1/2] is exact to rounding with this many terms.
template <typename Real>
struct ExpSeries {
  Real term[Simd<Real>::kExpTerms + 1] = {1};

  constexpr ExpSeries() {
    long double value = 1;
    for (int n = 1; n <= Simd<Real>::kExpTerms; ++n)
      term[n] = value *= 0.693147180559945309417L / n;
  }
};

// 2^x as power * (1 + rest), for x between the underflow and overflow thresholds.
template <typename Real>
JSA_INLINE void split_power(Vector<Real> x, Vector<Real>& power, Vector<Real>& rest) {
  using S = Simd<Real>;
  using Integers = typename S::Integers;
  static constexpr ExpSeries<Real> kSeries;
  // Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
  constexpr Real kRounder = Real(3) * (int64_t{1} << (S::kMantissaBits - 1)) + S::kExponentBias;

  const Vector<Real> shifted = x + kRounder;
  const Vector<Real> fraction = x - (shifted - kRounder);
  rest = splat(kSeries.term[S::kExpTerms]);
  JSA_UNROLL
  for (int n = S::kExpTerms - 1; n >= 1; --n) rest = rest * fraction + kSeries.term[n];
  rest *= fraction;
  power = (Vector<Real>)((Integers)shifted << S::kMantissaBits);
}

// 2^x, for x below the overflow threshold. Gives exactly 0 for -inf, and keeps NaN.
template <typename Real>
JSA_INLINE Vector<Real> power_of_two(Vector<Real> x) {
  Vector<Real> power, rest;
  split_power<Real>(x, power, rest);
  // Cut off well above the denormals, which would slow the products that follow.
  return x < Real(26 - Simd<Real>::kExponentBias) ? Vector<Real>{} : power * rest + power;
}

template <typename Real>
JSA_INLINE Vector<Real> exponential(Vector<Real> x) {
  return power_of_two<Real>(x * Real(kLog2E));
}

// Through e^2x - 1, which keeps its relative accuracy near zero.
template <typename Real>
JSA_INLINE Vector<Real> hyperbolic_tangent(Vector<Real> x) {
  x = x > 20 ? splat<Real>(20) : x < -20 ? splat<Real>(-20) : x;
  Vector<Real> power, rest;
  split_power<Real>(x * Real(2 * kLog2E), power, rest);
  const Vector<Real> growth = power * rest + (power - 1);
  return growth / (growth + 2);
}

}  // namespace jsa::cpu::JSA_ISA

// The arithmetic of score programs, as XLA defines it, for the CPU's interpreter and for the code
// that NVRTC compiles. Nothing here is undefined for any operand.
#pragma once

#include "common/arithmetic.h"

namespace jsa::op {

template <typename T>
constexpr bool kIsFloat = std::is_same_v<T, float> || std::is_same_v<T, double>;

// The type for T's sums and products: unsigned for integers, so that overflow wraps around.
template <typename T>
using Wrapping =
    std::conditional_t<kIsFloat<T>, T, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

template <typename T>
using Signed = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <typename T>
constexpr Wrapping<T> kBits = 8 * sizeof(T);

// Every pass must round a logit alike, so the compiler must not contract this into an FMA.
template <typename T>
JSA_INLINE T product(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) return __fmul_rn(a, b);
  if constexpr (std::is_same_v<T, double>) return __dmul_rn(a, b);
#endif
  return Wrapping<T>(a) * Wrapping<T>(b);
}

template <typename T>
JSA_INLINE T quotient(T a, T b) {
  if constexpr (kIsFloat<T>) return a / b;
  return b == 0 ? T(-1) : T(-1) < T(1) && b == T(-1) ? T(0 - Wrapping<T>(a)) : a / b;
}

template <typename T>
JSA_INLINE T remainder_of(T a, T b) {
  if constexpr (kIsFloat<T>) return fmod(a, b);
  return Wrapping<T>(a) - Wrapping<T>(product(quotient(a, b), b));
}

template <typename T>
JSA_INLINE T magnitude(T a) {
  if constexpr (kIsFloat<T>) return fabs(a);
  return a > 0 ? a : T(0 - Wrapping<T>(a));
}

JSA_INLINE int count_ones(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

// Rounds to `bits` significant bits, in steps of at least `finest`; past `largest`, to infinity.
JSA_INLINE float narrowed(float a, int bits, float finest, float largest) {
  const float power = bit_cast<float>(bit_cast<uint32_t>(a) & 0x7F800000);
  const float unit = greater(power * (2.0f / (1 << bits)), finest), rounded = rint(a / unit) * unit;
  return fabs(a) == INFINITY || fabs(rounded) > largest ? a * INFINITY : rounded;
}

// From a float to an integer, this saturates, and takes NaN to 0.
template <typename To, typename From>
JSA_INLINE To convert(From a) {
  if constexpr (kIsFloat<From> && !kIsFloat<To>) {
    constexpr To kMost = ~Wrapping<To>{0} >> (To(-1) < To(1)), kLeast = ~kMost;
    return a >= From(kMost) ? kMost : a <= From(kLeast) ? kLeast : a == a ? To(a) : 0;
  }
  return To(a);
}

enum class Takes { kFloats, kIntegers, kAny };

// X(name, what it takes, its result from operands a and b of type T). Bools are int32_t.
// clang-format off
#define JSA_OPERATIONS(X)                                                                      \
  X(add, kAny, T(Wrapping<T>(a) + Wrapping<T>(b)))                                             \
  X(sub, kAny, T(Wrapping<T>(a) - Wrapping<T>(b)))                                             \
  X(neg, kAny, T(-Wrapping<T>(a)))                                                             \
  X(mul, kAny, product(a, b))                                                                  \
  X(div, kAny, quotient(a, b))                                                                 \
  X(rem, kAny, remainder_of(a, b))                                                             \
  X(abs, kAny, magnitude(a))                                                                   \
  X(min, kAny, a < b || a != a ? a : b)                                                        \
  X(max, kAny, a > b || a != a ? a : b)                                                        \
  X(sign, kAny, a > 0 ? T(1) : a == 0 || a != a ? a : T(-1))                                   \
  X(eq, kAny, int32_t{a == b})                                                                 \
  X(ne, kAny, int32_t{a != b})                                                                 \
  X(lt, kAny, int32_t{a < b})                                                                  \
  X(le, kAny, int32_t{a <= b})                                                                 \
  X(bitwise_and, kIntegers, T(a & b))                                                          \
  X(bitwise_or, kIntegers, T(a | b))                                                           \
  X(bitwise_xor, kIntegers, T(a ^ b))                                                          \
  X(shift_left, kIntegers, T(Wrapping<T>(b) < kBits<T> ? Wrapping<T>(a) << b : 0))             \
  X(shift_right_logical, kIntegers, T(Wrapping<T>(b) < kBits<T> ? Wrapping<T>(a) >> b : 0))    \
  X(shift_right_arithmetic, kIntegers, T(Signed<T>(a) >> lesser(Wrapping<T>(b), kBits<T> - 1)))\
  X(population_count, kIntegers, T(count_ones(Wrapping<T>(a))))                                \
  X(bfloat16, kFloats, T(narrowed(a, 8, 0x1p-126f, 0x1.FEp127f)))                              \
  X(float16, kFloats, T(narrowed(a, 11, 0x1p-24f, 65504)))                                     \
  X(rsqrt, kFloats, 1 / sqrt(a))                                                               \
  X(logistic, kFloats, 1 / (1 + exp(-a)))                                                      \
  X(pow, kFloats, pow(a, b))                                                                   \
  X(atan2, kFloats, atan2(a, b))                                                               \
  X(nextafter, kFloats, nextafter(a, b))                                                       \
  JSA_AS_IN_C(X, floor) JSA_AS_IN_C(X, ceil) JSA_AS_IN_C(X, round) JSA_AS_IN_C(X, rint)        \
  JSA_AS_IN_C(X, sqrt) JSA_AS_IN_C(X, cbrt) JSA_AS_IN_C(X, exp) JSA_AS_IN_C(X, exp2)           \
  JSA_AS_IN_C(X, expm1) JSA_AS_IN_C(X, log) JSA_AS_IN_C(X, log1p) JSA_AS_IN_C(X, erf)          \
  JSA_AS_IN_C(X, erfc) JSA_AS_IN_C(X, sin) JSA_AS_IN_C(X, cos) JSA_AS_IN_C(X, tan)             \
  JSA_AS_IN_C(X, asin) JSA_AS_IN_C(X, acos) JSA_AS_IN_C(X, atan) JSA_AS_IN_C(X, sinh)          \
  JSA_AS_IN_C(X, cosh) JSA_AS_IN_C(X, tanh) JSA_AS_IN_C(X, asinh) JSA_AS_IN_C(X, acosh)        \
  JSA_AS_IN_C(X, atanh) JSA_AS_IN_C(X, log2)
#define JSA_AS_IN_C(X, name) X(name, kFloats, name(a))
// clang-format on

#define JSA_DEFINE(name, takes, result)                                          \
  template <typename T>                                                          \
  JSA_INLINE auto apply_##name([[maybe_unused]] T a, [[maybe_unused]] T b = 0) { \
    return result;                                                               \
  }
JSA_OPERATIONS(JSA_DEFINE)
#undef JSA_DEFINE

}  // namespace jsa::op

// Arithmetic that compiles for host and device.
#pragma once

#ifdef __CUDACC_RTC__
#include "cuda/device/nvrtc_prelude.cuh"
#else
#include <math.h>

#include <cfloat>
#include <cstdint>
#include <cstring>
#include <type_traits>
#endif

#ifdef __CUDACC__
#define JSA_INLINE __host__ __device__ __forceinline__
#else
// Forced, so that no copy compiled for one instruction set is linked into another's code.
#define JSA_INLINE inline __attribute__((always_inline))
#endif

// Keeps a short loop rolled, where its code would be repeated many times over.
#ifdef __CUDA_ARCH__
#define JSA_LOOP _Pragma("unroll 1")
#else
#define JSA_LOOP
#endif

namespace jsa {

template <typename T>
JSA_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
JSA_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
JSA_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

JSA_INLINE constexpr int gcd(int a, int b) {
  while (b != 0) {
    const int rest = a % b;
    a = b, b = rest;
  }
  return a;
}

template <typename To, typename From>
JSA_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// Divides numbers from 0 to 2^31 - 1 by a multiplication: a GPU has no division instruction.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value), shift_(0) {
    while (int64_t{1} << shift_ < value) ++shift_;
    factor_ = (((uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  JSA_INLINE int value() const { return value_; }

  JSA_INLINE friend int operator/(int n, const Divisor& d) {
    const uint32_t high = uint64_t{static_cast<uint32_t>(n)} * d.factor_ >> 32;
    return (high + n) >> d.shift_;
  }

  JSA_INLINE friend int operator%(int n, const Divisor& d) { return n - n / d * d.value_; }

 private:
  int value_, shift_;
  uint32_t factor_;
};

}  // namespace jsa

// The stored dtypes, and the type that each is computed in.
#pragma once

#include "cpu/simd.h"

namespace jsa::cpu::JSA_ISA {

template <typename Real_>
struct Native {
  using Real = Real_;
  Real value;

  JSA_INLINE Real widen() const { return value; }
  JSA_INLINE static Native round(Real x) { return {x}; }
};

struct BFloat16 {
  using Real = float;
  uint16_t bits;

  JSA_INLINE float widen() const { return bit_cast<float>(uint32_t{bits} << 16); }

  JSA_INLINE static BFloat16 round(float x) {
    const uint32_t wide = bit_cast<uint32_t>(x);
    const uint32_t to_even = wide + 0x7FFF + (wide >> 16 & 1);
    return {static_cast<uint16_t>(x != x ? 0x7FC0 : to_even >> 16)};
  }
};

struct Float16 {
  using Real = float;
  uint16_t bits;

  JSA_INLINE float widen() const {
    const uint32_t magnitude = bits & 0x7FFF;
    // Denormals go through an integer, since XLA's threads flush denormal floats to zero.
    const uint32_t small = bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
    const uint32_t large = (magnitude << 13) + ((magnitude >= 0x7C00 ? 224u : 112u) << 23);
    const uint32_t is_small = 0u - (magnitude < 0x400);
    return bit_cast<float>((small & is_small) | (large & ~is_small) | (bits & 0x8000u) << 16);
  }

  JSA_INLINE static Float16 round(float x) {
    const uint32_t wide = bit_cast<uint32_t>(x), magnitude = wide & 0x7FFFFFFF;
    uint32_t rounded = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    // Adding 0.5 makes the hardware round to a multiple of 2^-24.
    if (magnitude < 113u << 23)
      rounded = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0xFFF;
    if (magnitude >= 143u << 23) rounded = x != x ? 0x7E00 : 0x7C00;
    return {static_cast<uint16_t>(rounded | (wide >> 16 & 0x8000))};
  }
};

struct Int8 {
  int8_t value;

  JSA_INLINE float widen() const { return value; }
};

// float8_e4m3fn, which has no infinity.
struct Float8 {
  uint8_t bits;

  JSA_INLINE float widen() const {
    const uint32_t magnitude = bits & 0x7F;
    const uint32_t small = bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-9f);
    const uint32_t large = magnitude == 0x7F ? 0x7FC00000 : (magnitude << 20) + (120u << 23);
    const uint32_t is_small = 0u - (magnitude < 8);
    return bit_cast<float>((small & is_small) | (large & ~is_small) | (bits & 0x80u) << 24);
  }
};

template <typename Real>
constexpr DType kDTypeOf = sizeof(Real) == 4 ? DType::kFloat32 : DType::kFloat64;

// Calls `body(Real{})`, with the type that a dtype is computed in.
template <typename Body>
auto with_real(DType dtype, Body body) {
  return dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

// Calls `body(T{})`, for a dtype that is computed in Real. Passes that choose this late, as they
// load and store, are compiled twice and not four times.
template <typename Real, typename Body>
JSA_INLINE auto with_element(DType dtype, Body body) {
  if constexpr (sizeof(Real) == 4) {
    if (dtype == DType::kBFloat16) return body(BFloat16{});
    if (dtype == DType::kFloat16) return body(Float16{});
  }
  return body(Native<Real>{});
}

// Calls `body(T{})`, with the stored type of any dtype.
template <typename Body>
auto with_dtype(DType dtype, Body body) {
  return with_real(dtype, [&](auto real) { return with_element<decltype(real)>(dtype, body); });
}

}  // namespace jsa::cpu::JSA_ISA

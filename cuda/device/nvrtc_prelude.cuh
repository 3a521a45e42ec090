// Stand-ins for the little that kernels use from the C++ and CUDA headers. NVRTC comes with
// neither, so with these, run-time compilation needs only the NVRTC library installed.
#pragma once

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;

#define INT32_MAX 0x7FFFFFFF
#define FLT_MAX 0x1.FFFFFEp127f
#define DBL_MAX 0x1.FFFFFFFFFFFFFp1023
#define INFINITY __int_as_float(0x7F800000)

namespace std {

template <typename A, typename B>
constexpr bool is_same_v = false;
template <typename A>
constexpr bool is_same_v<A, A> = true;

template <typename T>
constexpr bool is_const_v = is_same_v<T, const T>;

template <bool kFirst, typename A, typename B>
struct conditional {
  using type = A;
};
template <typename A, typename B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool kFirst, typename A, typename B>
using conditional_t = typename conditional<kFirst, A, B>::type;

}  // namespace std

struct __half {
  uint16_t bits;

  __half() = default;
  explicit __half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  explicit operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

struct alignas(64) CUtensorMap {
  uint64_t opaque[16];
};

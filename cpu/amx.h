// Intel's tile registers, each as 16 rows of 64 bytes. Without JSA_AMX, plain loops do the same, so
// that any machine can test the kernel.
#pragma once

#include "cpu/elements.h"

namespace jsa::cpu::JSA_ISA {

constexpr int kAmxSide = 16;  // in 32-bit words, as are the pitches below

#if defined(JSA_AMX) || defined(JSA_EMULATED_AMX)
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif

#ifdef JSA_AMX

// The compilers' intrinsics do not all tell the optimiser what memory they touch.
class AmxTiles {
 public:
  JSA_INLINE explicit AmxTiles(bool is_used = true) : is_used_(is_used) {
    struct alignas(64) Shapes {
      uint8_t palette_and_reserved[16] = {1};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Shapes kShapes;
    if (is_used) asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }

  // Unless they are released, every context switch of this thread saves 8 KiB more.
  JSA_INLINE ~AmxTiles() {
    if (is_used_) asm volatile("tilerelease");
  }

  template <int kIndex>
  JSA_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kIndex));
  }

  template <int kIndex>
  JSA_INLINE void load(const void* source, int64_t pitch) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(source), "r"(pitch), "i"(kIndex) : "memory");
  }

  // For data that is not read again soon, and should leave L1 to what is.
  template <int kIndex>
  JSA_INLINE void stream(const void* source, int64_t pitch) {
    asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(source), "r"(pitch), "i"(kIndex)
                 : "memory");
  }

  template <int kIndex>
  JSA_INLINE void store(void* target, int64_t pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(target), "r"(pitch), "i"(kIndex)
                 : "memory");
  }

  // C[m, n] += the sum over k of A[m, k] . B[k, n], where each of those is a pair of bfloat16.
  template <int kC, int kA, int kB>
  JSA_INLINE void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kC), "i"(kA), "i"(kB));
  }

 private:
  const bool is_used_;
};

#else

class AmxTiles {
 public:
  explicit AmxTiles(bool /*is_used*/ = true) {}

  template <int kIndex>
  void clear() {
    std::memset(tiles_[kIndex], 0, sizeof(tiles_[kIndex]));
  }

  template <int kIndex>
  void load(const void* source, int64_t pitch) {
    for (int row = 0; row < kAmxSide; ++row)
      std::memcpy(tiles_[kIndex][row], static_cast<const char*>(source) + 4 * pitch * row, 64);
  }

  template <int kIndex>
  void stream(const void* source, int64_t pitch) {
    load<kIndex>(source, pitch);
  }

  template <int kIndex>
  void store(void* target, int64_t pitch) {
    for (int row = 0; row < kAmxSide; ++row)
      std::memcpy(static_cast<char*>(target) + 4 * pitch * row, tiles_[kIndex][row], 64);
  }

  template <int kC, int kA, int kB>
  void add_product() {
    const auto low = [](uint32_t pair) { return bit_cast<float>(pair << 16); };
    const auto high = [](uint32_t pair) { return bit_cast<float>(pair & 0xFFFF0000); };
    for (int m = 0; m < kAmxSide; ++m) {
      for (int n = 0; n < kAmxSide; ++n) {
        float sum = 0;
        for (int k = 0; k < kAmxSide; ++k) {
          const uint32_t a = tiles_[kA][m][k], b = tiles_[kB][k][n];
          sum += low(a) * low(b) + high(a) * high(b);
        }
        tiles_[kC][m][n] = bit_cast<uint32_t>(bit_cast<float>(tiles_[kC][m][n]) + sum);
      }
    }
  }

 private:
  uint32_t tiles_[8][kAmxSide][kAmxSide];
};

#endif

}  // namespace jsa::cpu::JSA_ISA

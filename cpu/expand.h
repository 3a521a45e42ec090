// Spreads the next nonzeros of a packed row over a vector, and multiplies it.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/elements.h"

namespace jsa::cpu::JSA_ISA {

struct Int8 {
  int8_t value;

  JSA_INLINE float widen() const { return value; }
};

// `spread` may read this far past the nonzeros that it uses.
constexpr int kOverreadBytes = 64;

#if defined(__AVX512F__)

JSA_INLINE __m512 widen_next(const Native<float>* source) { return _mm512_loadu_ps(source); }

JSA_INLINE __m512 widen_next(const BFloat16* source) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
  return (__m512)((Simd<float>::Integers)_mm512_maskz_cvtepu16_epi32(0xFFFF, halves) << 16);
}

JSA_INLINE __m512 widen_next(const Float16* source) {
  return _mm512_maskz_cvtph_ps(0xFFFF,
                               _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
}

JSA_INLINE __m512 widen_next(const Int8* source) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return __builtin_convertvector((Simd<float>::Integers)_mm512_maskz_cvtepi8_epi32(0xFFFF, bytes),
                                 Vector<float>);
}

// Takes a bit for each lane from the low end of `bits`, and moves `source` on.
template <typename V>
JSA_INLINE Vector<float> spread(uint64_t bits, const V*& source) {
  const uint16_t mask = bits;
  const __m512 spread = _mm512_maskz_expand_ps(mask, widen_next(source));
  source += __builtin_popcount(mask);
  return spread;
}

#elif defined(__AVX2__)

// What one byte of a bitmap does: where each of eight lanes finds its value. That goes to the
// lane's highest bytes, and an index with its sign set gives zero.
struct alignas(64) Shuffle {
  int8_t indices[32];
  int64_t count;  // of values; looked up, as that takes one instruction fewer than counting
};

template <int kValueBytes, int kLaneBytes>
constexpr auto kShuffles = [] {
  struct {
    Shuffle of[256];
  } table = {};
  for (int bits = 0; bits < 256; ++bits) {
    for (int byte = 0, next = 0; byte < 8 * kLaneBytes; ++byte) {
      const bool filled =
          bits >> byte / kLaneBytes & 1 && byte % kLaneBytes >= kLaneBytes - kValueBytes;
      table.of[bits].indices[byte] = filled ? next++ : -1;
    }
    table.of[bits].count = __builtin_popcount(bits);
  }
  return table;
}();

template <int kValueBytes, int kLaneBytes, typename V>
JSA_INLINE const __m256i& take_shuffle(uint64_t bits, const V*& source) {
  const Shuffle& shuffle = kShuffles<kValueBytes, kLaneBytes>.of[bits & 0xFF];
  source += shuffle.count;
  return *reinterpret_cast<const __m256i*>(shuffle.indices);
}

template <typename V>
JSA_INLINE __m256i spread_to_words(uint64_t bits, const V*& source) {
  const __m256i twice =
      _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
  return _mm256_shuffle_epi8(twice, take_shuffle<sizeof(V), 4>(bits, source));
}

JSA_INLINE __m256 spread(uint64_t bits, const BFloat16*& source) {
  return (__m256)spread_to_words(bits, source);
}

JSA_INLINE __m256 spread(uint64_t bits, const Int8*& source) {
  return _mm256_cvtepi32_ps(_mm256_srai_epi32(spread_to_words(bits, source), 24));
}

JSA_INLINE __m256 spread(uint64_t bits, const Float16*& source) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return _mm256_cvtph_ps(
      _mm_shuffle_epi8(halves, _mm256_castsi256_si128(take_shuffle<2, 2>(bits, source))));
}

JSA_INLINE __m256 spread(uint64_t bits, const Native<float>*& source) {
  const __m256 values = _mm256_loadu_ps(&source->value);
  const __m256i lanes =
      _mm256_cvtepi8_epi32(_mm256_castsi256_si128(take_shuffle<1, 1>(bits, source)));
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(values, lanes), _mm256_setzero_ps(),
                          (__m256)lanes);
}

#endif

// Multiplies kColumns of a row at a time, by x as Factors. T is x's type, and V the nonzeros'.
template <typename T, typename V>
struct Expander {
  using Factor = float;
  static constexpr int kColumns = greater(kLanes<float>, 8);
  struct Weights {
    Vector<float> parts[kColumns / kLanes<float>];
  };

  JSA_INLINE static Factor factor(T x) { return x.widen(); }

  JSA_INLINE static Weights next(uint64_t bits, const V*& source) {
#ifdef __AVX2__
    return {{spread(bits, source)}};
#else
    Weights weights;
    JSA_UNROLL
    for (int i = 0; i < kColumns; ++i) {
      const uint32_t kept = bits >> i & 1;
      weights.parts[i / kLanes<float>][i % kLanes<float>] =
          bit_cast<float>(bit_cast<uint32_t>(source->widen()) & -kept);
      source += kept;
    }
    return weights;
#endif
  }

  JSA_INLINE static void add(Vector<float>& sums, const Weights& weights, const Factor* x) {
    JSA_UNROLL
    for (int i = 0; i < kColumns / kLanes<float>; ++i)
      sums += weights.parts[i] * vector_at(x + i * kLanes<float>);
  }
};

#ifdef __AVX512BF16__
template <>
struct Expander<BFloat16, BFloat16> {
  using Factor = BFloat16;
  using Weights = __m512i;
  static constexpr int kColumns = 32;

  JSA_INLINE static Factor factor(BFloat16 x) { return x; }

  JSA_INLINE static Weights next(uint64_t bits, const BFloat16*& source) {
    const uint32_t mask = bits;
    // Not the form that reads memory itself, which AMD runs in microcode.
    const __m512i weights = _mm512_maskz_expand_epi16(mask, _mm512_loadu_si512(source));
    source += __builtin_popcount(mask);
    return weights;
  }

  JSA_INLINE static void add(Vector<float>& sums, Weights weights, const Factor* x) {
    sums = _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)_mm512_load_si512(x));
  }
};
#endif

}  // namespace jsa::cpu::JSA_ISA

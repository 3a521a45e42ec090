// Spreads the next nonzeros of a packed row over a vector.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/packed.h"
#include "cpu/elements.h"

namespace jsa::cpu::JSA_ISA {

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

// A vector of 32-bit words, whose meaning is given by one of the two forms below.
using Words32 = Simd<float>::Integers;

JSA_INLINE Words32 words_at(const void* source) {
  Words32 words;
  std::memcpy(&words, source, sizeof(words));
  return words;
}

// Each word is one column, as a float.
struct Floats {
  using Factor = float;

  template <typename T>
  JSA_INLINE static Factor factor(T x) {
    return x.widen();
  }

  // Takes a bit for each column from the low end of `bits`, and moves `source` on.
  template <typename V>
  JSA_INLINE static Words32 expand(uint64_t bits, const V*& source) {
#ifdef __AVX2__
    return (Words32)spread(bits, source);
#else
    Words32 words;
    JSA_UNROLL
    for (int i = 0; i < kLanes<float>; ++i) {
      const int32_t kept = bits >> i & 1;
      words[i] = bit_cast<int32_t>(source->widen()) & -kept;
      source += kept;
    }
    return words;
#endif
  }

  JSA_INLINE static void add_product(Vector<float>& sums, Words32 a, Words32 b) {
    sums += (Vector<float>)a * (Vector<float>)b;
  }
};

// Each word is two columns in bfloat16, which holds every int8 exactly.
struct Pairs {
  using Factor = BFloat16;

  JSA_INLINE static Factor factor(BFloat16 x) { return x; }

  template <typename V>
  JSA_INLINE static Words32 expand(uint64_t bits, const V*& source) {
#ifdef __AVX512BF16__
    const uint32_t mask = bits;
    // Not the form that reads memory itself, which AMD runs in microcode.
    const __m512i weights = _mm512_maskz_expand_epi16(mask, halves(source));
    source += __builtin_popcount(mask);
    return (Words32)weights;
#else
    Factor columns[2 * kLanes<float>] = {};
    for (int i = 0; i < 2 * kLanes<float>; ++i) {
      if (bits >> i & 1) columns[i] = BFloat16::round(source++->widen());
    }
    return words_at(columns);
#endif
  }

#ifdef __AVX512BF16__
  JSA_INLINE static void add_product(Vector<float>& sums, Words32 a, Words32 b) {
    sums = _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
  }

 private:
  JSA_INLINE static __m512i halves(const BFloat16* source) { return _mm512_loadu_si512(source); }

  JSA_INLINE static __m512i halves(const Int8* source) {
    return (__m512i)_mm512_cvtne2ps_pbh(widen_next(source + 16), widen_next(source));
  }
#endif
};

template <typename Form>
constexpr int kColumnsPerWord = 4 / sizeof(typename Form::Factor);

template <typename Form>
constexpr int kColumnsPerVector = kLanes<float> * kColumnsPerWord<Form>;

// Finds the nonzeros of a row's chunk of columns.
template <typename V>
class ChunkReader {
  static constexpr int kReach = kChunk + kOverreadBytes / sizeof(V);

 public:
  // Near the buffer's end the nonzeros are copied, since `expand` may read past them.
  JSA_INLINE const V* nonzeros(const PackedParams& p, const PackedMatrix& matrix, int row,
                               int chunk) {
    const int64_t first =
        matrix.first_nonzero + matrix.clamped(matrix.stored_range(row, chunk)).begin;
    const V* const source = static_cast<const V*>(p.nonzeros) + first;
    const int64_t left = p.all_nonzeros() - first;
    if (__builtin_expect(left >= kReach, true)) return source;
    for (int i = 0; i < kReach; ++i) spare_[i] = i < left ? source[i] : V{};
    return spare_;
  }

 private:
  V spare_[kReach];
};

}  // namespace jsa::cpu::JSA_ISA

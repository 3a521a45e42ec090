// Multiplies one word of each of eight packed rows by some vectors. Lane 4r + w of a warp has word
// w of a chunk of row r, and walks its nonzeros in shared memory.
#pragma once

#include "common/packed.h"
#include "cuda/device/mma.cuh"

namespace jsa::cuda::packed {

constexpr int kGroupRows = 8;

// A lane's 64-bit word, as two halves with a pointer each, so that their loads are independent.
template <typename V>
class Word {
 public:
  JSA_DEVICE Word(uint2 bits, uint32_t address) : bits_{bits.x, bits.y} {
    next_[0] = address, next_[1] = address + uint32_t{sizeof(V)} * __popc(bits.x);
  }

  // The bits of a column's value, or zero. Each half's columns must be asked for in order.
  JSA_DEVICE uint32_t take(int column) {
    uint32_t value = 0;
    if (!(bits_[column / 32] & 1u << column % 32)) return value;
#define JSA_TAKE(TYPE) \
  asm volatile("ld.shared." TYPE " %0, [%1];" : "=r"(value) : "r"(next_[column / 32]))
    if constexpr (sizeof(V) == 1) {
      JSA_TAKE("s8");
    } else if constexpr (sizeof(V) == 2) {
      JSA_TAKE("u16");
    } else {
      JSA_TAKE("b32");
    }
#undef JSA_TAKE
    next_[column / 32] += sizeof(V);
    return value;
  }

  JSA_DEVICE float take_float(int column) {
    const uint32_t bits = take(column);
    // int8 to float through the mantissa of 1.5 * 2^23: a conversion is several times as slow.
    if (sizeof(V) == 1) return __uint_as_float(bits + 0x4B400000) - 0x1.8p23f;
    if (std::is_same_v<V, __half>) return __half2float(__ushort_as_half(bits));
    return __uint_as_float(sizeof(V) == 2 ? bits << 16 : bits);
  }

  template <typename T>
  JSA_DEVICE uint32_t take_pair(int column) {
    if constexpr (std::is_same_v<T, V>) {
      const uint32_t low = take(column);
      return low + (take(column + 1) << 16);
    } else {
      const float low = take_float(column);
      return pack_pair<T>(low, take_float(column + 1));
    }
  }

 private:
  uint32_t bits_[2], next_[2];
};

// Loads a vector's entries for word `lane() % 4` of a chunk, or zeros where there are none.
template <typename T, typename Element>
JSA_DEVICE void load_entries(Element* target, const PackedParams& p, int batch, int vector,
                             int chunk) {
  constexpr int kPerLoad = 16 / sizeof(T);
  const int first = chunk * kChunk + lane() % 4 * kWordBits;
  const uint4* const source = reinterpret_cast<const uint4*>(p.vector<T>(batch, vector) + first);
  JSA_UNROLL
  for (int i = 0; i < kWordBits / kPerLoad; ++i) {
    const uint4 loaded =
        vector < p.vectors && first + i * kPerLoad < p.columns ? __ldg(source + i) : uint4{};
    memcpy(target + 4 * i, &loaded, sizeof(loaded));
  }
}

// For 16-bit vectors. They are mma's left operand, since the right one has only eight columns.
template <typename T_, typename V_, int kVectors_>
class OnTensorCores {
 public:
  using T = T_;
  using V = V_;
  static constexpr int kVectors = kVectors_;

  JSA_DEVICE void load(const PackedParams& p, int batch, int first_vector, int chunk) {
    JSA_UNROLL
    for (int half = 0; half < kVectors / 8; ++half) {
      load_entries<T>(x_[half], p, batch, first_vector + fragment_row(half), chunk);
    }
  }

  // `sums` is [vectors][kGroupRows].
  JSA_DEVICE void add_to(float* sums, int vectors, Word<V> word) const {
    float d[2][4] = {};
    JSA_UNROLL
    for (int step = 0; step < kWordBits / 4; ++step) {
      const int pair = 2 * step, first = kVectors == 8 ? pair / 4 * 4 : pair;
      const uint32_t low = word.template take_pair<T>(2 * pair);
      const uint32_t high = word.template take_pair<T>(2 * pair + 2);
      multiply_add<T>(d[step % 2], {x(0, first), x(1, first), x(0, first + 1), x(1, first + 1)},
                      low, high);
    }
    JSA_UNROLL
    for (int half = 0; half < kVectors / 8; ++half) {
      if (fragment_row(half) >= vectors) continue;
      const float* const odd = d[1] + (kVectors == 8 ? 2 : 2 * half);
      float2& two = reinterpret_cast<float2*>(sums)[32 * half + lane()];
      two = {two.x + d[0][2 * half] + odd[0], two.y + d[0][2 * half + 1] + odd[1]};
    }
  }

 private:
  // With eight vectors, the lower rows hold the odd steps' entries, so that two steps share one
  // operand and no register is moved.
  JSA_DEVICE uint32_t x(int half, int pair) const {
    return kVectors == 8 ? x_[0][pair + 2 * half] : x_[half][pair];
  }

  uint32_t x_[kVectors / 8][kWordBits / 2];
};

// For float32 vectors, which tensor cores would round.
template <typename V_, int kVectors_>
class InFloat {
 public:
  using T = float;
  using V = V_;
  static constexpr int kVectors = kVectors_;

  JSA_DEVICE void load(const PackedParams& p, int batch, int first_vector, int chunk) {
    load_entries<T>(x_, p, batch, first_vector + fragment_row(0) % kVectors, chunk);
  }

  JSA_DEVICE void add_to(float* sums, int vectors, Word<V> word) const {
    float d[kVectors] = {};
    const int own_word = lane() % 4;
    JSA_UNROLL
    for (int step = 0; step < kWordBits; ++step) {
      const int column = step % 2 * 32 + step / 2;
      const float weight = word.take_float(column);
      JSA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        d[v] += weight *
                (kVectors == 1 ? x_[column] : __shfl_sync(kAllLanes, x_[column], 4 * v + own_word));
      }
    }
    JSA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      d[v] += __shfl_xor_sync(kAllLanes, d[v], 1);
      d[v] += __shfl_xor_sync(kAllLanes, d[v], 2);
      if (own_word == 0 && v < vectors) sums[v * kGroupRows + fragment_row(0)] += d[v];
    }
  }

 private:
  float x_[kWordBits];
};

}  // namespace jsa::cuda::packed

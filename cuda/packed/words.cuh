// Expands half a word of a packed matrix's bitmap, from nonzeros in shared memory into registers.
#pragma once

#include "common/packed.h"
#include "cuda/device/fragment.cuh"

namespace jsa::cuda::packed {

// A lane's columns of one row: their bits, and their first nonzero's address in shared memory.
struct alignas(8) HalfWord {
  uint32_t bits, address;
};

template <typename Stored>
JSA_DEVICE Stored load_shared(uint32_t address) {
  return *static_cast<const Stored*>(__cvta_shared_to_generic(address));
}

// Two int8, in bytes 0 and 2, as two T. With the low seven bits in a mantissa, subtracting the sign
// bit in the same place is exact, and several times as fast as a conversion.
template <typename T>
JSA_DEVICE uint32_t widen(uint32_t bytes) {
  constexpr bool kIsHalf = std::is_same_v<T, __half>;
  constexpr uint32_t kExponents = kIsHalf ? 0x64006400 : 0x43004300;
  uint32_t parts[2] = {(bytes & 0x007F007F) | kExponents, (bytes & 0x00800080) | kExponents};
  std::conditional_t<kIsHalf, __half2, __nv_bfloat162> pairs[2];
  memcpy(pairs, parts, sizeof(pairs));
  pairs[0] = __hsub2(pairs[0], pairs[1]);
  memcpy(parts, pairs, sizeof(pairs));
  return parts[0];
}

// Expands a column at a time. Columns must be asked for in order.
template <typename V>
class ByColumn {
 public:
  JSA_DEVICE ByColumn(HalfWord word) : word_(word) {}

  JSA_DEVICE uint32_t take_bits(int column) {
    uint32_t bits = 0;
    if (!(word_.bits & 1u << column)) return bits;
#define JSA_TAKE(TYPE) \
  asm volatile("ld.shared." TYPE " %0, [%1];" : "=r"(bits) : "r"(word_.address))
    if constexpr (sizeof(V) == 1) {
      JSA_TAKE("s8");
    } else if constexpr (sizeof(V) == 2) {
      JSA_TAKE("u16");
    } else {
      JSA_TAKE("b32");
    }
#undef JSA_TAKE
    word_.address += sizeof(V);
    return bits;
  }

  JSA_DEVICE float take(int column) {
    const uint32_t bits = take_bits(column);
    // int8 to float through the mantissa of 1.5 * 2^23: a conversion is several times as slow.
    if (sizeof(V) == 1) return __uint_as_float(bits + 0x4B400000) - 0x1.8p23f;
    if (std::is_same_v<V, __half>) return __half2float(__ushort_as_half(bits));
    return __uint_as_float(sizeof(V) == 2 ? bits << 16 : bits);
  }

  template <typename T>
  JSA_DEVICE uint32_t take_pair(int pair) {
    const uint32_t low = take_bits(2 * pair), high = take_bits(2 * pair + 1);
    return sizeof(V) == 1 ? widen<T>(__byte_perm(low, high, 0x5410)) : low + (high << 16);
  }

 private:
  HalfWord word_;
};

// Expands two columns at a time, in order, with half as many loads. Nonzeros are loaded in aligned
// couples. A pair of columns starts at most one couple, so each of its entries is one of four:
// zero, the second of the last couple, or the first or second of the new one.
template <typename V>
class ByPair {
  using Couple = std::conditional_t<sizeof(V) == 1, uint16_t, uint32_t>;

 public:
  JSA_DEVICE ByPair(HalfWord word) {
    // A set bit of `parity` says that a nonzero in that column is the first of its couple.
    uint32_t parity = word.bits ^ (word.address / sizeof(V) & 1);
    JSA_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) parity ^= parity << distance;
    const uint32_t firsts = word.bits & parity, seconds = word.bits & ~parity;
    constexpr uint32_t kEven = 0x55555555;
    // The choice among those four, in two bits for each pair's even column and for its odd one.
    const uint32_t even = (seconds & kEven) | (firsts << 1 & ~kEven);
    const uint32_t odd = (seconds >> 1 & kEven) | ((firsts | (firsts << 1 & seconds)) & ~kEven);
    choices_[0] = __byte_perm(even, odd, 0x5140), choices_[1] = __byte_perm(even, odd, 0x7362);
    starts_ = even | odd;
    const uint32_t couple = load_shared<Couple>(word.address & -sizeof(Couple));
    next_ = (word.address + sizeof(V)) & -sizeof(Couple);
    last_ = __byte_perm(couple, 0, sizeof(V) == 1 ? 0x1444 : 0x3244);
  }

  template <typename T>
  JSA_DEVICE uint32_t take_pair(int pair) {
    // dp2a turns the two choices into the four nibbles that name a byte each.
    constexpr uint32_t kSteps = sizeof(V) == 1 ? 0x01000001 : 0x22000022;
    constexpr uint32_t kZeros = sizeof(V) == 1 ? 0x0202 : 0x1010;
    const uint32_t choices = choices_[pair / 8] >> pair % 4 * 2 & 0x03030303;
    const uint32_t selector =
        pair / 4 % 2 ? __dp2a_hi(kSteps, choices, kZeros) : __dp2a_lo(kSteps, choices, kZeros);
    // In PTX, so that the load needs no value where it is skipped, and waits for no other.
    uint32_t entries;
#define JSA_TAKE(TYPE, SIZE, SECOND)                                                 \
  asm volatile(                                                                      \
      "{\n.reg .pred starts;\n.reg .b32 couple;\nsetp.ne.u32 starts, %3, 0;\n"       \
      "@starts ld.shared." TYPE " couple, [%2];\n@starts add.u32 %2, %2, " SIZE      \
      ";\n"                                                                          \
      "prmt.b32 %0, %1, couple, %4;\n@starts prmt.b32 %1, couple, 0, " SECOND ";\n}" \
      : "=r"(entries), "+r"(last_), "+r"(next_)                                      \
      : "r"(starts_ & 2u << 2 * pair), "r"(selector))
    if constexpr (sizeof(V) == 1) {
      JSA_TAKE("u16", "2", "0x1444");
    } else {
      JSA_TAKE("b32", "4", "0x3244");
    }
#undef JSA_TAKE
    return sizeof(V) == 1 ? widen<T>(entries) : entries;
  }

 private:
  uint32_t choices_[2], starts_, next_;
  uint32_t last_;  // zero, and above it the second of the last couple
};

}  // namespace jsa::cuda::packed

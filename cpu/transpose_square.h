// Transposes a square, whose side is a vector's length, in registers.
#pragma once

#include <utility>

#include "cpu/simd.h"

namespace jsa::cpu::JSA_ISA {

template <int... kIndex, typename Integers>
JSA_INLINE Integers shuffled(Integers a, Integers b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Integers{kIndex...});
#endif
}

// Swaps the two off-diagonal blocks of every square of side 2 * kBlock, and so on down to 1.
template <int kBlock, typename Integers, int... kLane>
JSA_INLINE void swap_blocks(Integers* rows, std::integer_sequence<int, kLane...> lanes) {
  constexpr int kSide = sizeof...(kLane);
  JSA_UNROLL
  for (int row = 0; row < kSide; ++row) {
    if (row & kBlock) continue;
    const Integers a = rows[row], b = rows[row + kBlock];
    rows[row] = shuffled<(kLane & kBlock ? kSide + kLane - kBlock : kLane)...>(a, b);
    rows[row + kBlock] = shuffled<(kLane & kBlock ? kSide + kLane : kLane + kBlock)...>(a, b);
  }
  if constexpr (kBlock > 1) swap_blocks<kBlock / 2>(rows, lanes);
}

template <typename Word>
JSA_INLINE void transpose_square(Word* target, int target_pitch, const Word* source,
                                 int source_pitch) {
  constexpr int kSide = kLanes<Word>;
  typename Simd<std::conditional_t<sizeof(Word) == 4, float, double>>::Integers rows[kSide];
  JSA_UNROLL
  for (int row = 0; row < kSide; ++row)
    std::memcpy(&rows[row], source + row * source_pitch, kVectorBytes);
  swap_blocks<kSide / 2>(rows, std::make_integer_sequence<int, kSide>{});
  JSA_UNROLL
  for (int row = 0; row < kSide; ++row)
    std::memcpy(target + row * target_pitch, &rows[row], kVectorBytes);
}

}  // namespace jsa::cpu::JSA_ISA

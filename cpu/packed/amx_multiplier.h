// A Multiplier for blocks.h, on AMX. The block is the left operand, which is row-major as it is
// expanded. Tiles 0 to 3 hold sums, 4 and 5 the block's halves, and 6 and 7 two groups of x.
#pragma once

#include "cpu/amx.h"
#include "cpu/packed/blocks.h"
#include "cpu/transpose_square.h"

namespace jsa::cpu::JSA_ISA {

class AmxMultiplier {
 public:
  using Form = Pairs;
  // At 4096 columns, this many vectors take half of L2.
  static constexpr int kRows = 2 * kAmxSide, kGroup = kAmxSide, kMostVectors = 8 * kGroup;

  AmxMultiplier(Arena& arena, int room, int vectors)
      : room_(room),
        vectors_(vectors),
        expanded_(arena.take<int32_t>(kRows * kSlabPitch)),
        sums_(arena.take<float>(kRows * room)),
        by_vector_(arena.take<float>(room * kRows)) {}

  // One for each cache line that is expanded.
  int prefetches_per_word() const { return kRows / kAmxSide; }

  template <typename Expand>
  void add(Expand expand, const void* x, int words, bool is_first, Prefetcher& ahead) {
    for (int row = 0; row < kRows; ++row) {
      expand(expanded_ + row * kSlabPitch, row);
      for (int word = 0; word < words; word += kAmxSide) ahead.step();
    }
    for (int v = 0; v < vectors_; v += 2 * kGroup) {
      const char* const groups = static_cast<const char*>(x) + 4 * v * words;
      vectors_ - v > kGroup ? add_groups<true>(sums_ + v, groups, words, is_first)
                            : add_groups<false>(sums_ + v, groups, words, is_first);
    }
  }

  const float* finish() const {
    for (int v = 0; v < vectors_; v += kLanes<float>) {
      for (int row = 0; row < kRows; row += kLanes<float>)
        transpose_square(by_vector_ + v * kRows + row, kRows, sums_ + row * room_ + v, room_);
    }
    return by_vector_;
  }

 private:
  template <bool kTwo>
  void add_groups(float* upper, const char* x, int words, bool is_first) {
    float* const lower = upper + kAmxSide * room_;
    start<0>(upper, is_first), start<1>(lower, is_first);
    if (kTwo) start<2>(upper + kGroup, is_first), start<3>(lower + kGroup, is_first);
    for (int word = 0; word < words; word += kAmxSide) {
      tiles_.load<6>(x + 4 * kGroup * word, kGroup);
      tiles_.load<4>(expanded_ + word, kSlabPitch);
      tiles_.add_product<0, 4, 6>();
      tiles_.load<5>(expanded_ + kAmxSide * kSlabPitch + word, kSlabPitch);
      tiles_.add_product<1, 5, 6>();
      if (!kTwo) continue;
      tiles_.load<7>(x + 4 * kGroup * (words + word), kGroup);
      tiles_.add_product<2, 4, 7>();
      tiles_.add_product<3, 5, 7>();
    }
    tiles_.store<0>(upper, room_), tiles_.store<1>(lower, room_);
    if (kTwo) tiles_.store<2>(upper + kGroup, room_), tiles_.store<3>(lower + kGroup, room_);
  }

  template <int kIndex>
  void start(const float* sums, bool is_first) {
    is_first ? tiles_.clear<kIndex>() : tiles_.load<kIndex>(sums, room_);
  }

  const int room_, vectors_;
  int32_t* const expanded_;
  float *const sums_, *const by_vector_;  // [row, vector], and its transpose
  AmxTiles tiles_;
};

}  // namespace jsa::cpu::JSA_ISA

// A Multiplier for blocks.h, on AMX. The block is the left operand, which is row-major as it is
// expanded. Tiles 0 to 3 hold sums, 4 and 5 the block's halves, and 6 and 7 two groups of x.
//
// A slab is multiplied while the next is expanded, so that the tile and vector units overlap.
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
  // Two slabs fit in L1.
  static constexpr int kSlabWords = 128, kSlabPitch = kSlabWords + kSlabPadding;
  static constexpr bool kPrefetchesRows = false;

  AmxMultiplier(Arena& arena, int room, int vectors)
      : room_(room),
        vectors_(vectors),
        expanded_(arena.take<int32_t>(2 * kRows * kSlabPitch)),
        sums_(arena.take<float>(kRows * room)),
        by_vector_(arena.take<float>(room * kRows)) {}

  // One for each cache line that is expanded.
  int prefetches_per_word() const { return kRows / kAmxSide; }

  template <typename Expand>
  JSA_INLINE void add(Expand expand, const void* x, int words, bool is_first, Prefetcher& ahead) {
    int32_t* const block = expanded_ + (waiting_.block == expanded_) * kRows * kSlabPitch;
    Prefetcher in_registers = ahead;
    int row = 0;
    const auto expand_rows = [&](int count) __attribute__((always_inline)) {
      for (const int end = lesser(row + count, kRows); row < end; ++row) {
        expand(block + row * kSlabPitch, row);
        for (int word = 0; word < words; word += kAmxSide) in_registers.step();
      }
    };
    if (!is_first) multiply(/*is_last=*/false, expand_rows);
    expand_rows(kRows);
    ahead = in_registers;
    waiting_ = {block, static_cast<const char*>(x), words, is_first};
  }

  const float* finish() {
    multiply(/*is_last=*/true, [](int) {});
    for (int v = 0; v < vectors_; v += kLanes<float>) {
      for (int row = 0; row < kRows; row += kLanes<float>)
        transpose_square(by_vector_ + v * kRows + row, kRows, sums_ + row * room_ + v, room_);
    }
    return by_vector_;
  }

 private:
  struct Slab {
    const int32_t* block;
    const char* x;
    int words;
    bool is_first;
  };

  // Multiplies the waiting slab, and calls `expand_rows(count)` between its steps.
  template <typename ExpandRows>
  JSA_INLINE void multiply(bool is_last, ExpandRows expand_rows) {
    const auto [block, all_x, words, is_first] = waiting_;
    // With two groups or fewer, the sums stay in their tiles from slab to slab.
    const bool sums_stay = vectors_ <= 2 * kGroup;
    for (int v = 0; v < vectors_; v += 2 * kGroup) {
      const bool has_two = vectors_ - v > kGroup;
      const char* const x = all_x + 4 * v * words;
      float *const upper = sums_ + v, *const lower = upper + kAmxSide * room_;
      if (is_first || !sums_stay) {
        start<0>(upper, is_first), start<1>(lower, is_first);
        if (has_two) start<2>(upper + kGroup, is_first), start<3>(lower + kGroup, is_first);
      }
      for (int word = 0; word < words; word += kAmxSide) {
        tiles_.stream<6>(x + 4 * kGroup * word, kGroup);
        tiles_.load<4>(block + word, kSlabPitch);
        tiles_.add_product<0, 4, 6>();
        tiles_.load<5>(block + kAmxSide * kSlabPitch + word, kSlabPitch);
        tiles_.add_product<1, 5, 6>();
        if (has_two) {
          tiles_.stream<7>(x + 4 * kGroup * (words + word), kGroup);
          tiles_.add_product<2, 4, 7>();
          tiles_.add_product<3, 5, 7>();
        }
        expand_rows(kRows * kAmxSide / kSlabWords);
      }
      if (sums_stay && !is_last) return;
      tiles_.store<0>(upper, room_), tiles_.store<1>(lower, room_);
      if (has_two) tiles_.store<2>(upper + kGroup, room_), tiles_.store<3>(lower + kGroup, room_);
    }
  }

  template <int kIndex>
  void start(const float* sums, bool is_first) {
    is_first ? tiles_.clear<kIndex>() : tiles_.load<kIndex>(sums, room_);
  }

  const int room_, vectors_;
  int32_t* const expanded_;
  float *const sums_, *const by_vector_;  // [row, vector], and its transpose
  Slab waiting_ = {};                     // expanded, and not yet multiplied
  AmxTiles tiles_;
};

}  // namespace jsa::cpu::JSA_ISA

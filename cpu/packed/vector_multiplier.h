// A Multiplier for blocks.h. The block's rows lie along the lanes and x is broadcast, so that any
// number of vectors fills the registers, and nothing is summed across lanes.
#pragma once

#include "cpu/packed/blocks.h"
#include "cpu/transpose_square.h"

namespace jsa::cpu::JSA_ISA {

template <typename Form_>
class VectorMultiplier {
  // A product keeps kGroup x kVectorsHigh sums in registers.
  static constexpr int kVectorsHigh = kVectorRegisters / 8, kSide = kLanes<float>;
  static constexpr int kPrefetchBytes = 2048;  // for x, which is too large for L2

 public:
  using Form = Form_;
  static constexpr int kRows = kVectorsHigh * kSide, kGroup = 6, kMostVectors = 32 * kGroup;
  static constexpr int kSlabWords = 256, kSlabPitch = kSlabWords + kSlabPadding;
  static constexpr bool kPrefetchesRows = true;

  VectorMultiplier(Arena& arena, int room, int vectors)
      : vectors_(vectors),
        expanded_(arena.take<int32_t>(kSide * kSlabPitch)),
        panel_(arena.take<int32_t>(kSlabWords * kRows)),
        sums_(arena.take<float>(room * kRows)) {}

  int prefetches_per_word() const { return ceil_div(vectors_, kGroup); }

  template <typename Expand>
  void add(Expand expand, const void* x, int words, bool is_first, Prefetcher& ahead) {
    for (int first = 0; first < kRows; first += kSide) {
      for (int row = 0; row < kSide; ++row) expand(expanded_ + row * kSlabPitch, first + row);
      for (int word = 0; word < words; word += kSide)
        transpose_square(panel_ + word * kRows + first, kRows, expanded_ + word, kSlabPitch);
    }
    for (int v = 0; v < vectors_; v += kGroup) {
      const auto multiply = vectors_ - v > 4   ? add_group<kGroup>
                            : vectors_ - v > 2 ? add_group<4>
                                               : add_group<2>;
      ahead = multiply(sums_ + v * kRows, panel_, static_cast<const char*>(x) + 4 * v * words,
                       words, is_first, ahead);
    }
  }

  const float* finish() const { return sums_; }

 private:
  template <int kVectors>
  static Prefetcher add_group(float* totals, const int32_t* panel, const char* x, int words,
                              bool is_first, Prefetcher ahead) {
    Vector<float> sums[kVectors][kVectorsHigh] = {};
    for (int word = 0; word < words; ++word, panel += kRows, x += 4 * kGroup) {
      ahead.step();
      __builtin_prefetch(x + kPrefetchBytes);
      JSA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        int32_t factor;
        std::memcpy(&factor, x + 4 * v, 4);
        JSA_UNROLL
        for (int i = 0; i < kVectorsHigh; ++i)
          Form::add_product(sums[v][i], words_at(panel + i * kSide), factor + Words32{});
      }
    }
    JSA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      JSA_UNROLL
      for (int i = 0; i < kVectorsHigh; ++i) {
        Vector<float>& total = vector_at(totals + v * kRows + i * kSide);
        total = is_first ? sums[v][i] : total + sums[v][i];
      }
    }
    return ahead;
  }

  const int vectors_;
  int32_t *const expanded_, *const panel_;  // [row, word], and the whole block as [word, row]
  float* const sums_;
};

}  // namespace jsa::cpu::JSA_ISA

// A panel is a few vectors' worth of owned tokens, one to a lane. Scores are [streamed token,
// lane], so the softmax needs no work across lanes, and results are [column, lane], so any head
// size fits without padding.
#pragma once

#include "common/masking.h"
#include "cpu/simd.h"

namespace jsa::cpu::JSA_ISA {

// A product keeps kPanelVectors x kProductRows sums in registers.
constexpr int kPanelVectors = kVectorRegisters / 8;
constexpr int kProductRows = 6;

template <typename Real>
constexpr int kPanel = kPanelVectors * kLanes<Real>;

template <typename Real>
struct Strided {
  Real* data;
  int64_t row_stride, column_stride;
};

enum class Into { kOverwrite, kAdd };

template <Into kInto, int kRows, typename Real>
JSA_INLINE void multiply_rows(Real* c, int64_t c_stride, Strided<const Real> a, const Real* b,
                              int depth) {
  Vector<Real> sums[kRows][kPanelVectors] = {};
  const Real* column = a.data;
  _Pragma("GCC unroll 2")
  for (int k = 0; k < depth; ++k, column += a.column_stride, b += kPanel<Real>) {
    JSA_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector<Real> factor = splat(column[r * a.row_stride]);
      JSA_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        sums[r][v] += factor * vector_at(b + v * kLanes<Real>);
    }
  }
  JSA_UNROLL
  for (int r = 0; r < kRows; ++r) {
    JSA_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      Vector<Real>& target = vector_at(c + r * c_stride + v * kLanes<Real>);
      target = kInto == Into::kAdd ? target + sums[r][v] : sums[r][v];
    }
  }
}

// c[rows, panel] = or += a[rows, depth] @ b[depth, panel]
template <Into kInto, typename Real>
void multiply(Real* c, Strided<const Real> a, const Real* b, int rows, int depth,
              int64_t c_stride = kPanel<Real>) {
  const auto advance = [&](int count) {
    c += count * c_stride;
    a.data += count * a.row_stride;
    rows -= count;
  };
  // Eight rows go as four and four: two alone would leave the multipliers waiting on each other.
  for (; rows >= kProductRows && rows != 8; advance(kProductRows)) {
    multiply_rows<kInto, kProductRows>(c, c_stride, a, b, depth);
  }
  for (; rows >= 4; advance(4)) multiply_rows<kInto, 4>(c, c_stride, a, b, depth);
  for (; rows >= 1; advance(1)) multiply_rows<kInto, 1>(c, c_stride, a, b, depth);
}

// The kept pairs of one panel in one tile.
template <typename Real>
class PanelMask {
  using Integers = typename Simd<Real>::Integers;
  using Bits = unsigned __int128;

 public:
  template <Axis kOwn>
  static PanelMask of(const Masking& masking, const TileMask& mask, Origin at) {
    PanelMask panel;
    if (!mask.partial()) return panel;
    uint32_t any[kWordsPerRow] = {}, all[kWordsPerRow] = {~0u, ~0u, ~0u, ~0u};
    for (int lane = 0; lane < kPanel<Real>; ++lane) {
      const auto row =
          kept_in_row<kOwn>(masking, mask, {at.batch, at.head, at.own + lane, at.streamed});
      for (int w = 0; w < kWordsPerRow; ++w) {
        panel.words_[w][lane / kLanes<Real>][lane % kLanes<Real>] = row.word[w];
        any[w] |= row.word[w];
        all[w] &= row.word[w];
      }
    }
    panel.any_ = joined(any);
    panel.all_ = joined(all);
    return panel;
  }

  // Calls `visit(first, count)` for each stretch of streamed tokens below `limit` that holds
  // kept pairs. Gaps are skipped where they cover an aligned group of eight.
  template <typename Visit>
  void for_each_span(int limit, Visit visit) const {
    const auto group = [&](int first) { return static_cast<unsigned>(any_ >> first) & 0xFF; };
    for (int next = 0; next < limit; next += 8) {
      if (!group(next)) continue;
      const int first = next + __builtin_ctz(group(next));
      while (next + 8 < limit && group(next + 8)) next += 8;
      const int end = lesser(next + 32 - __builtin_clz(group(next)), limit);
      if (first < end) visit(first, end - first);
    }
  }

  // Sets the scores of dropped pairs to -inf. `scores` has a row for each streamed token from
  // `first` on.
  void drop_others(Real* scores, int first, int count) const {
    if (!~all_) return;
    for (int token = first; token < first + count; ++token, scores += kPanel<Real>) {
      if (all_ >> token & 1) continue;
      const auto bit = static_cast<typename Simd<Real>::Integer>(1u << token % 32);
      for (int v = 0; v < kPanelVectors; ++v) {
        Vector<Real>& row = vector_at(scores + v * kLanes<Real>);
        row = (words_[token / 32][v] & bit) == 0 ? splat<Real>(-kInfinity) : row;
      }
    }
  }

 private:
  template <Axis kOwn>
  static Words<kWordsPerRow> kept_in_row(const Masking& masking, const TileMask& mask, Origin at) {
    auto row = kept_words<kOwn, kWordsPerRow>(masking, mask, at);
    if (!mask.by_pair) return row;
    for_each_comparison<kOwn>(
        masking, at.batch, [&](auto own_number, const int32_t* streamed, auto keeps) {
          const int own = own_number(at.own);
          for (int w = 0; w < kWordsPerRow; ++w) {
            uint32_t word = 0;
            for (int i = 0; i < 32; ++i)
              word |= uint32_t{keeps(own, streamed[at.streamed + 32 * w + i])} << i;
            row.word[w] &= word;
          }
        });
    return row;
  }

  static Bits joined(const uint32_t (&words)[kWordsPerRow]) {
    return Bits{uint64_t{words[3]} << 32 | words[2]} << 64 | uint64_t{words[1]} << 32 | words[0];
  }

  Integers words_[kWordsPerRow][kPanelVectors];
  Bits any_ = ~Bits{0}, all_ = ~Bits{0};
};

}  // namespace jsa::cpu::JSA_ISA

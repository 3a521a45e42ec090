// Reads the keywords that change scores and weights, for one example and query head.
#pragma once

#include <cmath>
#include <cstring>

#include "common/params.h"

namespace jsa {

// For logits, which every pass must round alike: left to itself, a compiler fuses a * b + c in
// some places and not in others.
template <typename Real>
JSA_INLINE Real fused_multiply_add(Real a, Real b, Real c) {
#if defined(__CUDA_ARCH__) || defined(__FP_FAST_FMA)
  return sizeof(Real) == 4 ? fmaf(a, b, c) : Real(fma(double{a}, double{b}, double{c}));
#else
  return a * b + c;
#endif
}

JSA_INLINE int query_offset(const Problem& p, int batch) {
  return p.scores.offsets ? *p.scores.offsets.of<int32_t>(batch) : 0;
}

template <typename Real>
JSA_INLINE Real scale_of(const Problem& p, int batch) {
  return p.scores.scale ? *p.scores.scale.of<Real>(batch) : static_cast<Real>(p.scale);
}

template <typename Real>
JSA_INLINE Real sink_of(const Problem& p, int batch, int head) {
  return p.scores.sinks ? *p.scores.sinks.of<Real>(batch, head) : -INFINITY;
}

template <typename Real>
struct HeadScores {
  Real scale, slope;
  int position;                            // of the first query
  const int32_t *query_draws, *key_draws;  // null without dropout

  JSA_INLINE static HeadScores of(const Problem& p, int batch, int head) {
    const Scores& s = p.scores;
    return {scale_of<Real>(p, batch), s.slopes ? *s.slopes.of<Real>(batch, head) : 0,
            s.first_position ? *s.first_position.of<int32_t>(batch) : 0,
            s.query_draws ? s.query_draws.of<int32_t>(batch, head) : nullptr,
            s.key_draws ? s.key_draws.of<int32_t>(batch) : nullptr};
  }

  JSA_INLINE Real distance(const Scores& s, int batch, int query, int key) const {
    if (s.key_positions) {
      query = s.query_positions.of<int32_t>(batch)[query];
      key = s.key_positions.of<int32_t>(batch)[key];
    }
    const int64_t difference = int64_t{position} + query - key;
    return static_cast<Real>(difference < 0 ? -difference : difference);
  }
};

JSA_INLINE bool survives(const Scores& s, uint32_t one_draw, uint32_t other_draw) {
  return one_draw * other_draw >= s.threshold;
}

// The dense and the sparse bias, by token. Indices are clamped, so dropped pairs may be asked about
// too.
template <typename Real>
class Biases {
 public:
  JSA_INLINE Biases(const Problem& p, int batch, int head)
      : s_(p.scores), batch_(batch), head_(head), offset_(query_offset(p, batch)) {}

  // Where a tile's pair is in the value layout.
  JSA_INLINE int64_t place(int query, int key) const {
    if (!s_.entries) return 0;
    const int position = lesser<int64_t>(greater<int64_t>(int64_t{offset_} + query, 0), INT32_MAX);
    const int64_t block = s_.entries.index(position >> s_.query_shift, key >> s_.key_shift);
    const int64_t entry = greater(s_.entries.template of<int32_t>(batch_, head_)[block], 0);
    return (entry << s_.query_shift | (position & ((1 << s_.query_shift) - 1))) << s_.key_shift |
           (key & ((1 << s_.key_shift) - 1));
  }

  JSA_INLINE Real at(int query, int key, int64_t place) const {
    Real sum = 0;
    if (s_.bias_is_bfloat16) {
      const uint32_t bits = uint32_t{element<uint16_t>(s_.bias, query, key)} << 16;
      float wide;
      memcpy(&wide, &bits, sizeof(wide));
      sum = wide;
    } else if (s_.bias) {
      sum = element<Real>(s_.bias, query, key);
    }
    return s_.sparse_bias ? sum + stored(s_.sparse_bias, place) : sum;
  }

  JSA_INLINE void add_gradient(const Gradients& g, int query, int key, int64_t place,
                               Real d_score) const {
    if (d_score == 0) return;
    if (g.d_bias) add_atomically(element<Real>(g.d_bias, query, key), d_score);
    if (g.d_sparse_bias) add_atomically(stored(g.d_sparse_bias, place), d_score);
  }

  JSA_INLINE void add_row_sum(const Gradients& g, int query, Real sum) const {
    if (g.row_sums && query >= 0 && sum != 0)
      add_atomically(element<Real>(g.row_sums, query, 0), sum);
  }

 private:
  template <typename T>
  JSA_INLINE T& element(const Table& t, int query, int key) const {
    return t.of<T>(batch_, head_)[t.index(query, key)];
  }

  JSA_INLINE Real& stored(const Table& t, int64_t place) const {
    return t.of<Real>(batch_, head_)[lesser<int64_t>(place, t.columns - 1)];
  }

  JSA_INLINE static void add_atomically(Real& target, Real value) {
#ifdef __CUDA_ARCH__
    atomicAdd(&target, value);
#else
    Real before, after;
    __atomic_load(&target, &before, __ATOMIC_RELAXED);
    do {
      after = before + value;
    } while (!__atomic_compare_exchange(&target, &before, &after, true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED));
#endif
  }

  const Scores& s_;
  int batch_, head_, offset_;
};

// The end of a softmax, from a logit near its largest and the sum of its weights relative to that.
// It joins the sink, and what the results hold already if they accumulate.
template <typename Real>
class RowResult {
 public:
  JSA_INLINE RowResult(const Problem& p, int batch, int token, int head, Real top, Real total)
      : factor(p.scores.boost), row_max_(top), total_(total) {
    if (const Real sink = sink_of<Real>(p, batch, head); sink != -INFINITY) join(sink, 0);
    if (p.out.accumulates) {
      earlier_share = join(*p.row_max.result_row<Real>(batch, token, head),
                           *p.log_sum.result_row<Real>(batch, token, head));
    }
    if (total_ != 0) factor /= total_, earlier_share /= total_;
  }

  JSA_INLINE void store_statistics(const Problem& p, int batch, int token, int head) const {
    *p.row_max.result_row<Real>(batch, token, head) = row_max_;
    *p.log_sum.result_row<Real>(batch, token, head) =
        total_ == 0 ? kLowest<Real> : Real(log(total_));
  }

  Real factor;             // for the weighted values
  Real earlier_share = 0;  // for what `out` holds

 private:
  // Returns the other softmax's sum, relative to the new maximum.
  JSA_INLINE Real join(Real row_max, Real log_sum) {
    const Real top = greater(row_max_, row_max), correction = exp(row_max_ - top);
    const Real sum = exp(row_max - top + log_sum);
    row_max_ = top, factor *= correction, total_ = total_ * correction + sum;
    return sum;
  }

  Real row_max_, total_;
};

}  // namespace jsa

// Every keyword of attention, one pair at a time, for the row engine.
#pragma once

#include "common/masking.h"
#include "common/row_walk.h"
#include "common/scores.h"

namespace jsa {

// One token's pairs under one query head. Without kKeywords, the call has none but is_causal.
template <typename Real, Axis kOwn, bool kKeywords = true>
class PairRules {
  static constexpr bool kOwnsQuery = kOwn == Axis::kQuery;

 public:
  struct Pair {
    int token;  // on the other axis; -1 if the pair is not kept
    int64_t place;
    Real addend;
    bool survives;
  };

  struct Logit {
    Real value, slope;  // the slope of the cap
  };

  PairRules() = default;
  JSA_INLINE PairRules(const Problem& p, int batch, int head, int own)
      : batch_(batch), head_(head), own_(own) {
    if (kKeywords) scores_ = HeadScores<Real>::of(p, batch, head);
    if (kKeywords && !kOwnsQuery) offset_ = query_offset(p, batch);
  }

  // `listed` is what the plan gives: a key, or a query's row.
  JSA_INLINE Pair look_up(const Problem& p, int listed, int64_t place) const {
    Pair pair{listed, place, 0, true};
    if (kKeywords && !kOwnsQuery && listed >= 0) {
      const int64_t token = int64_t{listed} - offset_;
      pair.token = token >= 0 && token < p.query.tokens ? token : -1;
    }
    const int query = query_of(pair), key = key_of(pair);
    if (p.masking.is_causal && key > query) pair.token = -1;
    if (!kKeywords || pair.token < 0) return pair;
    if (p.masking.any_arrays() && !keeps_pair(p.masking, batch_, head_, query, key))
      return {-1, 0, 0, true};
    if (p.scores.any_biases()) pair.addend = Biases<Real>(p, batch_, head_).at(query, key, place);
    if (p.scores.slopes)
      pair.addend = fused_multiply_add(-scores_.slope, distance(p, pair), pair.addend);
    if (pair.addend == -INFINITY) pair.token = -1;
    if (scores_.query_draws) {
      pair.survives = survives(p.scores, scores_.query_draws[query], scores_.key_draws[key]);
    }
    return pair;
  }

  JSA_INLINE Real scale(const Problem& p) const {
    return kKeywords ? scores_.scale : Real(p.scale);
  }

  JSA_INLINE Logit logit(const Problem& p, const Pair& pair, Real product) const {
    const Real cap = p.scores.softcap;
    if (!kKeywords || cap == 0) return {fused_multiply_add(product, scale(p), pair.addend), 1};
    const Real capped = tanh(product * scores_.scale / cap);
    return {fused_multiply_add(cap, capped, pair.addend), 1 - capped * capped};
  }

  // What dropout multiplies the pair's weight by.
  JSA_INLINE static Real dropout(const Problem& p, const Pair& pair) {
    return !kKeywords ? 1 : pair.survives ? Real(p.scores.boost) : 0;
  }

  // Returns the pair's term of the row sum.
  JSA_INLINE Real add_gradients(const Problem& p, const Gradients& g, const Pair& pair,
                                Real d_logit) const {
    if (!kKeywords || !g.any_of_scores() || pair.token < 0) return 0;
    Biases<Real>(p, batch_, head_)
        .add_gradient(g, query_of(pair), key_of(pair), pair.place, d_logit);
    return g.row_term(d_logit, distance(p, pair));
  }

  JSA_INLINE void add_row_sum(const Problem& p, const Gradients& g, Real sum) const {
    if (kKeywords && g.row_sums) Biases<Real>(p, batch_, head_).add_row_sum(g, own_, sum);
  }

 private:
  JSA_INLINE int query_of(const Pair& pair) const { return kOwnsQuery ? own_ : pair.token; }
  JSA_INLINE int key_of(const Pair& pair) const { return kOwnsQuery ? pair.token : own_; }
  JSA_INLINE Real distance(const Problem& p, const Pair& pair) const {
    return scores_.distance(p.scores, batch_, query_of(pair), key_of(pair));
  }

  int batch_, head_, own_, offset_ = 0;
  HeadScores<Real> scores_;
};

// A query's row in the pattern, or -1 if it has none.
JSA_INLINE int pattern_row(const RowLists& by_query, int offset, int query) {
  const int64_t position = int64_t{offset} + query;
  return position >= 0 && position < by_query.padded_tokens() ? position : -1;
}

}  // namespace jsa

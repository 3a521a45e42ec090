// The masking, one pair at a time, for the row engine.
#pragma once

#include "common/masking.h"
#include "common/row_walk.h"
#include "common/scores.h"

namespace jsa {

// Masks one token's pairs in one query head. Without kKeywords, only is_causal is applied.
template <Axis kOwn, bool kKeywords = true>
class PairRules {
  static constexpr bool kOwnsQuery = kOwn == Axis::kQuery;

 public:
  PairRules() = default;
  JSA_INLINE PairRules(const Problem& p, int batch, int head, int own)
      : batch_(batch), head_(head), own_(own) {
    if (kKeywords && !kOwnsQuery) offset_ = query_offset(p, batch);
  }

  // `token` is what the plan lists: a key, or a query's row in the pattern. Returns the index of
  // that key or query, or -1 if the pair is dropped.
  JSA_INLINE int look_up(const Problem& p, int token) const {
    if (kKeywords && !kOwnsQuery && token >= 0) {
      const int64_t shifted = int64_t{token} - offset_;
      token = shifted >= 0 && shifted < p.query.tokens ? shifted : -1;
    }
    if (p.masking.is_causal && key(token) > query(token)) token = -1;
    if (!kKeywords || token < 0 || !p.masking.any_arrays()) return token;
    return keeps_pair(p.masking, batch_, head_, query(token), key(token)) ? token : -1;
  }

  JSA_INLINE int query(int token) const { return kOwnsQuery ? own_ : token; }
  JSA_INLINE int key(int token) const { return kOwnsQuery ? token : own_; }

 private:
  int batch_, head_, own_, offset_ = 0;
};

// A query's row in the pattern, or -1 if it has none.
JSA_INLINE int pattern_row(const RowLists& by_query, int offset, int query) {
  const int64_t position = int64_t{offset} + query;
  return position >= 0 && position < by_query.padded_tokens() ? position : -1;
}

}  // namespace jsa

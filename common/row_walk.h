// Reads a plan by rows. Every index is checked, so that none can make a kernel leave its buffers.
#pragma once

#include "common/attention_params.h"

namespace jsa {

struct EntryRange {
  int begin, end;
};

// One head's matrix, by query or by key.
template <Axis kOwn>
class RowWalk {
 public:
  JSA_INLINE RowWalk(const Problem& p, const RowLists& lists, int batch, int query_head)
      : num_entries_(lists.num_entries),
        num_others_(kOwn == Axis::kQuery ? p.key.tokens : p.query.tokens),
        is_causal_(p.cuts.is_causal) {
    const int64_t matrix = matrix_index(p, lists, batch, query_head);
    offsets_ = lists.offsets + matrix * (lists.num_lines + 1);
    indices_ = lists.indices + matrix * lists.num_entries;
    if (p.cuts.key_bits) {
      const int64_t words = int64_t{ceil_div(p.key.tokens, kTile)} * kWordsPerRow;
      key_bits_ = p.cuts.key_bits + p.cuts.key_bits_batch(batch) * words;
    }
  }

  JSA_INLINE EntryRange entries(int line) const {
    const int begin = lesser(greater(offsets_[line], 0), num_entries_);
    return {begin, lesser(greater(offsets_[line + 1], begin), num_entries_)};
  }

  // The token that an entry of `line` pairs it with, or -1 if the pair is not kept.
  JSA_INLINE int other(int line, int entry) const {
    const int token = indices_[entry];
    if (static_cast<unsigned>(token) >= static_cast<unsigned>(num_others_)) return -1;
    const int query = kOwn == Axis::kQuery ? line : token,
              key = kOwn == Axis::kQuery ? token : line;
    if (is_causal_ && key > query) return -1;
    return key_bits_ && !(key_bits_[key / 32] >> key % 32 & 1) ? -1 : token;
  }

 private:
  const int32_t *offsets_, *indices_;
  const uint32_t* key_bits_ = nullptr;
  int num_entries_, num_others_;
  bool is_causal_;
};

}  // namespace jsa

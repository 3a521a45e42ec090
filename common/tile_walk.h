// Reads a plan: which tiles a line meets, and which pairs each of them keeps.
// Every index is clamped, so that no plan can make a kernel leave its buffers.
#pragma once

#include "common/params.h"

namespace jsa {

template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t word[kCount];
};

struct TileMask {
  const uint32_t* plan_bits;  // [kTile, kWordsPerRow], or null if the plan keeps every pair
  const uint32_t* key_bits;   // [kWordsPerRow], or null if every key is kept
  bool diagonal;              // cut by is_causal

  JSA_INLINE bool cut() const { return key_bits || diagonal; }
  JSA_INLINE bool partial() const { return plan_bits || cut(); }

  // The kept pairs of the tile's owned token `row`: one bit per streamed token, 32 to a word.
  template <Axis kOwn, int kCount>
  JSA_INLINE Words<kCount> words(int row, int first_word) const {
    using Result = Words<kCount>;
    Result kept;
    for (int i = 0; i < kCount; ++i) kept.word[i] = ~0u;
    if (plan_bits) {
      kept = *reinterpret_cast<const Result*>(plan_bits + row * kWordsPerRow + first_word);
    }
    if (key_bits) {
      for (int i = 0; i < kCount; ++i) {
        kept.word[i] &= kOwn == Axis::kQuery ? key_bits[first_word + i]
                                             : 0u - (key_bits[row / 32] >> (row % 32) & 1);
      }
    }
    if (diagonal) {
      for (int i = 0; i < kCount; ++i) {
        const int own_place = row - 32 * (first_word + i);
        kept.word[i] &= kOwn == Axis::kQuery ? low_bits(own_place + 1) : ~low_bits(own_place);
      }
    }
    return kept;
  }

 private:
  JSA_INLINE static uint32_t low_bits(int count) {
    return count >= 32 ? ~0u : (1u << greater(count, 0)) - 1;
  }
};

// The line with the rank-th longest list.
JSA_INLINE int line_by_rank(const TileLists& lists, int batch, int query_head, int rank) {
  const int line = lists.order[lists.matrix(batch, query_head) * lists.num_lines + rank];
  return lesser(greater(line, 0), lists.num_lines - 1);
}

// The tiles of one line, in rising order, less those that the cuts empty.
template <Axis kOwn>
class TileWalk {
 public:
  JSA_INLINE TileWalk(const AttentionParams& p, const TileLists& lists, int batch, int query_head,
                      int line)
      : line_(line), num_slots_(lists.num_slots), is_causal_(p.cuts.is_causal) {
    const int64_t matrix = lists.matrix(batch, query_head);
    const int32_t* offsets = lists.offsets + matrix * (lists.num_lines + 1) + line;
    const int first_run = lesser(greater(offsets[0], 0), lists.num_runs);
    run_ = lists.runs + matrix * lists.num_runs + first_run;
    runs_left_ = lesser(greater(offsets[1], 0), lists.num_runs) - first_run;
    bits_ = lists.bits + matrix * lists.num_slots * kTile * kWordsPerRow;

    const int key_tiles = ceil_div(p.key.tokens, kTile);
    limit_ = kOwn == Axis::kQuery ? key_tiles : ceil_div(p.query.tokens, kTile);
    if (is_causal_ && kOwn == Axis::kQuery) limit_ = lesser(limit_, line + 1);
    if (p.cuts.key_bits) {
      key_bits_ =
          p.cuts.key_bits + int64_t{p.cuts.key_bits_batch(batch)} * key_tiles * kWordsPerRow;
    }
  }

  JSA_INLINE bool next(int& tile, TileMask& mask) {
    do {
      while (next_ >= end_) {
        if (runs_left_-- <= 0) return false;
        start_run(*run_++);
      }
      tile = next_++;
    } while (!apply_key_bits(kOwn == Axis::kQuery ? tile : line_, mask));
    mask.plan_bits = slot_ < 0 ? nullptr : bits_ + int64_t{slot_} * kTile * kWordsPerRow;
    mask.diagonal = is_causal_ && tile == line_;
    return true;
  }

 private:
  JSA_INLINE void start_run(Run run) {
    const int first = lesser(greater(run.first, 0), limit_);
    next_ = is_causal_ && kOwn == Axis::kKey ? greater(first, line_) : first;
    end_ = first + lesser(greater(run.count, 0), limit_ - first);
    slot_ = lesser(run.slot, num_slots_ - 1);
  }

  // False if no key of the tile is kept.
  JSA_INLINE bool apply_key_bits(int key_tile, TileMask& mask) const {
    mask.key_bits = nullptr;
    if (!key_bits_) return true;
    const uint32_t* words = key_bits_ + key_tile * kWordsPerRow;
    if (~(words[0] & words[1] & words[2] & words[3])) mask.key_bits = words;
    return words[0] | words[1] | words[2] | words[3];
  }

  const Run* run_;
  const uint32_t* bits_;
  const uint32_t* key_bits_ = nullptr;
  int line_, num_slots_, runs_left_, limit_;
  int next_ = 0, end_ = 0, slot_ = 0;
  bool is_causal_;
};

}  // namespace jsa

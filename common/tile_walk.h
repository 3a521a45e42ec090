// Reads a plan: which tiles a line meets, and which pairs each of them keeps.
// Every index is clamped, so that no plan can make a kernel leave its buffers.
#pragma once

#include "common/params.h"

namespace jsa {

// What the cuts do to a tile. The codes between these say which of its quarters they keep.
enum TileCode : uint8_t { kDead = 0, kWhole = 15, kMaskedByPair = 16 };

struct TileMask {
  const uint32_t* plan_bits;  // [kTile, kWordsPerRow], or null if the plan keeps every pair
  bool by_pair;               // cut by the arrays of Masking
  bool diagonal;              // cut by is_causal

  JSA_INLINE bool masked() const { return by_pair || diagonal; }
  JSA_INLINE bool partial() const { return plan_bits || masked(); }
};

// The line with the rank-th longest list.
JSA_INLINE int line_by_rank(const TileLists& lists, int batch, int query_head, int rank) {
  const int line = lists.order[lists.matrix(batch, query_head) * lists.num_lines + rank];
  return lesser(greater(line, 0), lists.num_lines - 1);
}

// The tiles of one line, less those that the cuts empty. They rise, except under ALiBi by query:
// a softmax that meets the nearest keys first need not move its shift again.
template <Axis kOwn>
class TileWalk {
 public:
  JSA_INLINE TileWalk(const AttentionParams& p, const TileLists& lists, int batch, int query_head,
                      int line)
      : p_(&p), line_(line), num_slots_(lists.num_slots), part_(batch & (p.parts - 1)) {
    const int64_t matrix = lists.matrix(batch, query_head);
    const int32_t* offsets = lists.offsets + matrix * (lists.num_lines + 1) + line;
    const int first_run = lesser(greater(offsets[0], 0), lists.num_runs);
    run_ = lists.runs + matrix * lists.num_runs + first_run;
    runs_left_ = lesser(greater(offsets[1], 0), lists.num_runs) - first_run;
    if (falls()) run_ += runs_left_ - 1;
    bits_ = lists.bits + matrix * lists.num_slots * kTile * kWordsPerRow;
    if (const Table& codes = p.masking.side(kOwn).codes) {
      codes_ = codes.of<uint8_t>(batch, query_head) + int64_t{line} * codes.columns;
    }
  }

  JSA_INLINE bool next(int& tile, TileMask& mask) {
    int code;
    do {
      while (next_ >= end_) {
        if (runs_left_-- <= 0) return false;
        start_run(*run_);
        run_ += falls() ? -1 : 1;
      }
      tile = falls() ? mirror_ - next_ : next_;
      code = codes_ ? codes_[tile] : uint8_t{kWhole};
      next_ += p_->parts;
      if (codes_ && p_->parts <= 8 && !falls()) skip_dead_tiles();
    } while (code == kDead);

    constexpr int kTileWords = kTile * kWordsPerRow;
    mask.plan_bits = slot_ < 0 ? nullptr : bits_ + int64_t{slot_} * kTileWords;
    mask.diagonal = p_->masking.is_causal && tile == line_;
    mask.by_pair = code != kWhole;
    if (code < kWhole && slot_ < 0 && p_->masking.quarter_bits) {
      mask.plan_bits = p_->masking.quarter_bits + code * kTileWords;
      mask.by_pair = false;
    }
    return true;
  }

 private:
  JSA_INLINE bool falls() const { return kOwn == Axis::kQuery && p_->scores.slopes; }

  JSA_INLINE void start_run(Run run) {
    const bool is_causal = p_->masking.is_causal;
    int limit = ceil_div((kOwn == Axis::kQuery ? p_->key : p_->query).tokens, kTile);
    if (is_causal && kOwn == Axis::kQuery) limit = lesser(limit, line_ + 1);
    const int first = lesser(greater(run.first, 0), limit);
    next_ = is_causal && kOwn == Axis::kKey ? greater(first, line_) : first;
    next_ += (part_ - next_) & (p_->parts - 1);
    end_ = first + lesser(greater(run.count, 0), limit - first);
    mirror_ = first + end_ - 1;
    slot_ = lesser(run.slot, num_slots_ - 1);
  }

  // On to the next tile that may be live. Rows of codes are padded to multiples of 32.
  JSA_INLINE void skip_dead_tiles() {
    const uint64_t* const eights = reinterpret_cast<const uint64_t*>(codes_);
    while (next_ < end_) {
      const uint64_t eight = eights[next_ >> 3];
      if (const uint64_t ahead = eight >> 8 * (next_ & 7)) {
        next_ += trailing_zeros(ahead) >> 3;
        break;
      }
      const uint64_t* const four = eights + (next_ >> 5 << 2);
      next_ = (next_ | (eight || (four[0] | four[1] | four[2] | four[3]) ? 7 : 31)) + 1;
    }
    next_ += (part_ - next_) & (p_->parts - 1);
  }

  JSA_INLINE static int trailing_zeros(uint64_t bits) {
#ifdef __CUDA_ARCH__
    return __ffsll(bits) - 1;
#else
    return __builtin_ctzll(bits);
#endif
  }

  const AttentionParams* p_;
  const Run* run_;
  const uint32_t* bits_;
  const uint8_t* codes_ = nullptr;
  int line_, num_slots_, part_, runs_left_;
  int next_ = 0, end_ = 0, mirror_ = 0, slot_ = 0;
};

}  // namespace jsa

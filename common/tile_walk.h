// Reads a tile plan: which tiles a block row has, and which pairs each of them keeps. Every index
// is clamped, so that no plan can make a kernel leave its buffers.
#pragma once

#include "common/params.h"

namespace jsa {

// What the masking does to a tile. Codes 1 to 14 have a bit for each 64 x 64 quarter that is kept.
enum TileCode : uint8_t { kDead = 0, kWhole = 15, kMaskedByPair = 16 };

struct TileMask {
  const uint32_t* plan_bits;  // [kTile, kWordsPerRow], or null if the plan keeps every pair
  bool by_pair;               // Masking's tables may drop some pairs
  bool diagonal;              // is_causal drops some pairs

  JSA_INLINE bool masked() const { return by_pair || diagonal; }
  JSA_INLINE bool partial() const { return plan_bits || masked(); }
};

// The block row with the rank-th longest list.
JSA_INLINE int block_row_by_rank(const TileLists& lists, int batch, int query_head, int rank) {
  const int block_row = lists.order[lists.matrix(batch, query_head) * lists.num_block_rows + rank];
  return lesser(greater(block_row, 0), lists.num_block_rows - 1);
}

// For a plan with one matrix.
JSA_INLINE int tiles_in_longest_row(const TileLists& lists) {
  const int32_t* const offsets = lists.offsets + block_row_by_rank(lists, 0, 0, 0);
  const int first = greater(offsets[0], 0),
            last = lesser(greater(offsets[1], 0), lists.num_runs) - 1;
  if (first > last) return 0;
  return lists.runs[last].number + lists.runs[last].count - lists.runs[first].number;
}

// The tiles of one block row, less those that the masking empties. They come in rising order, or in
// falling order for a bias such as ALiBi: an online softmax that meets the nearest keys first finds
// its maximum early, and seldom rescales.
template <Axis kOwn>
class TileWalk {
 public:
  JSA_INLINE TileWalk(const AttentionParams& p, const TileLists& lists, int batch, int query_head,
                      int block_row)
      : p_(&p), block_row_(block_row), num_slots_(lists.bits.rows) {
    const int64_t matrix = lists.matrix(batch, query_head);
    const int32_t* offsets = lists.offsets + matrix * (lists.num_block_rows + 1) + block_row;
    const int first_run = lesser(greater(offsets[0], 0), lists.num_runs);
    run_ = lists.runs + matrix * lists.num_runs + first_run;
    runs_left_ = lesser(greater(offsets[1], 0), lists.num_runs) - first_run;
    if (falls()) run_ += runs_left_ - 1;
    bits_ = lists.bits.of<uint32_t>(batch, query_head);
    if (const Table& codes = p.masking.side(kOwn).codes)
      codes_ = codes.of<uint8_t>(batch, query_head);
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
      code = codes_ ? codes_[tile + to_number_] : uint8_t{kWhole};
      ++next_;
      if (codes_ && !falls()) skip_dead_tiles();
    } while (code == kDead);

    constexpr int kTileWords = kTile * kWordsPerRow;
    mask.plan_bits = slot_ < 0 ? nullptr : bits_ + int64_t{slot_} * kTileWords;
    mask.diagonal = p_->masking.is_causal && tile == block_row_;
    mask.by_pair = code != kWhole;
    if (code < kWhole && slot_ < 0 && p_->masking.quarter_bits) {
      mask.plan_bits = p_->masking.quarter_bits + code * kTileWords;
      mask.by_pair = false;
    }
    return true;
  }

 private:
  JSA_INLINE bool falls() const { return kOwn == Axis::kQuery && p_->scores.keys_fall; }

  JSA_INLINE void start_run(Run run) {
    const bool is_causal = p_->masking.is_causal;
    int limit = ceil_div((kOwn == Axis::kQuery ? p_->key : p_->query).places(), kTile);
    if (is_causal && kOwn == Axis::kQuery) limit = lesser(limit, block_row_ + 1);
    const int first = lesser(greater(run.first, 0), limit);
    next_ = is_causal && kOwn == Axis::kKey ? greater(first, block_row_) : first;
    int count = lesser(greater(run.count, 0), limit - first);
    if (codes_) {
      const int num_codes = p_->masking.side(kOwn).codes.columns;
      const int number = lesser(greater(run.number, 0), num_codes);
      count = lesser(count, num_codes - number), to_number_ = number - first;
    }
    end_ = first + count;
    mirror_ = first + end_ - 1;
    slot_ = lesser(run.slot, num_slots_ - 1);
  }

  // Skips dead tiles, testing 8 or 32 codes at a time. The codes are padded to a multiple of 32.
  JSA_INLINE void skip_dead_tiles() {
    const uint64_t* const eights = reinterpret_cast<const uint64_t*>(codes_);
    int number = next_ + to_number_;
    while (number < end_ + to_number_) {
      const uint64_t eight = eights[number >> 3];
      if (const uint64_t ahead = eight >> 8 * (number & 7)) {
        number += trailing_zeros(ahead) >> 3;
        break;
      }
      const uint64_t* const four = eights + (number >> 5 << 2);
      number = (number | (eight || (four[0] | four[1] | four[2] | four[3]) ? 7 : 31)) + 1;
    }
    next_ = number - to_number_;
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
  int block_row_, num_slots_, runs_left_;
  int next_ = 0, end_ = 0, mirror_ = 0, slot_ = 0, to_number_ = 0;
};

}  // namespace jsa

// Applies the keywords that drop pairs: to a token's row of a tile, or to one pair.
#pragma once

#include "common/tile_walk.h"

namespace jsa {

template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t word[kCount];
};

// Where a block of scores starts: its example, its query head, and its first place on each axis.
struct Origin {
  int batch, head, own, streamed;
};

JSA_INLINE uint32_t low_bits(int count) {
  return count >= 32 ? ~0u : (1u << greater(count, 0)) - 1;
}

// The words of `key_mask`, or null.
JSA_INLINE const uint32_t* key_mask_bits(const Masking& masking, int batch) {
  return masking.key_mask ? masking.key_mask.of<uint32_t>(batch) : nullptr;
}

JSA_INLINE bool is_excluded(const uint32_t* key_mask, int key) {
  return key_mask && !(key_mask[key / 32] >> key % 32 & 1);
}

// The row of a BitMatrix for one owned token.
class BitRow {
 public:
  JSA_INLINE BitRow(const BitMatrix& matrix, int batch, int head, int own)
      : words_(matrix.of<uint32_t>(batch, head) + matrix.index(own >> matrix.row_shift, 0)),
        last_(matrix.columns - 1),
        shift_(matrix.column_shift) {}

  // Bit 0 is for the block that holds `streamed`, and the higher bits for the blocks after it.
  JSA_INLINE uint32_t from(int streamed) const {
    const int block = streamed >> shift_;
    return words_[lesser(block / 32, last_)] >> block % 32;
  }

  // A bit for each of the 32 tokens from `streamed` on. No block is 2 or 4 tokens wide. For widths
  // of 8 and 16, the multiplications spread the blocks' bits apart and then repeat each.
  JSA_INLINE uint32_t word(int streamed) const {
    const uint32_t bits = from(streamed);
    if (shift_ == 0) return bits;
    if (shift_ == 3) return ((bits & 15) * 0x204081 & 0x01010101) * 0xFF;
    if (shift_ == 4) return ((bits & 3) * 0x8001 & 0x00010001) * 0xFFFF;
    return 0u - (bits & 1);
  }

 private:
  const uint32_t* words_;
  int last_, shift_;
};

// A bit for each of the 32 * kCount streamed tokens from `at.streamed` on, set if its pair with
// `at.own` is kept. The caller must still apply `for_each_comparison`.
template <Axis kOwn, int kCount>
JSA_INLINE Words<kCount> kept_words(const Masking& masking, const TileMask& mask, Origin at) {
  Words<kCount> kept;
  const auto narrow = [&](auto word_from) {
    for (int i = 0; i < kCount; ++i) kept.word[i] &= word_from(at.streamed + 32 * i);
  };
  for (int i = 0; i < kCount; ++i) kept.word[i] = ~0u;
  if (mask.plan_bits) {
    const int first = at.own % kTile * kWordsPerRow + (kCount == 4 ? 0 : at.streamed % kTile / 32);
    kept = *reinterpret_cast<const Words<kCount>*>(mask.plan_bits + first);
  }
  if (mask.diagonal) {
    narrow([&](int first) {
      return kOwn == Axis::kQuery ? low_bits(at.own - first + 1) : ~low_bits(at.own - first);
    });
  }
  if (!mask.by_pair) return kept;
  if (const uint32_t* const key_mask = key_mask_bits(masking, at.batch)) {
    narrow([&](int first) {
      return kOwn == Axis::kQuery ? key_mask[first / 32] : is_excluded(key_mask, at.own) - 1u;
    });
  }
  JSA_LOOP
  for (int m = 0; m < masking.num_matrices; ++m) {
    const BitRow row(masking.side(kOwn).matrices[m], at.batch, at.head, at.own);
    narrow([&](int first) { return row.word(first); });
  }
  if (kOwn == Axis::kQuery && masking.ranges && !masking.key_positions) {
    const int32_t* const range = masking.ranges.of<int32_t>(at.batch) + at.own;
    const int start = greater(range[0], 0), stop = greater(range[masking.ranges.columns], 0);
    narrow([&](int first) { return low_bits(stop - first) & ~low_bits(start - first); });
  }
  return kept;
}

// Segment ids and ranges compare a number of the owned token with one of the streamed token. For
// each such test, calls `visit(own_number(token), streamed_numbers, keeps(own, streamed))`.
template <Axis kOwn, typename Visit>
JSA_INLINE void for_each_comparison(const Masking& masking, int batch, Visit visit) {
  if (masking.query_ids) {
    const int32_t* const own =
        (kOwn == Axis::kQuery ? masking.query_ids : masking.key_ids).of<int32_t>(batch);
    visit([own](int token) { return own[token]; },
          (kOwn == Axis::kQuery ? masking.key_ids : masking.query_ids).of<int32_t>(batch),
          [](int a, int b) { return a == b; });
  }
  if (!masking.ranges || (kOwn == Axis::kQuery && !masking.key_positions)) return;
  const int32_t* const starts = masking.ranges.of<int32_t>(batch);
  const int32_t* const stops = starts + masking.ranges.columns;
  const int32_t* const keys =
      masking.key_positions ? masking.key_positions.of<int32_t>(batch) : nullptr;
  if constexpr (kOwn == Axis::kQuery) {
    visit([starts](int query) { return starts[query]; }, keys,
          [](int start, int key) { return start <= key; });
    visit([stops](int query) { return stops[query]; }, keys,
          [](int stop, int key) { return key < stop; });
  } else {
    const auto position = [keys](int key) { return keys ? keys[key] : key; };
    visit(position, starts, [](int key, int start) { return start <= key; });
    visit(position, stops, [](int key, int stop) { return key < stop; });
  }
}

JSA_INLINE bool keeps_pair(const Masking& masking, int batch, int head, int query, int key) {
  if (masking.is_causal && key > query) return false;
  if (is_excluded(key_mask_bits(masking, batch), key)) return false;
  JSA_LOOP
  for (int m = 0; m < masking.num_matrices; ++m) {
    if (!(BitRow(masking.by_query.matrices[m], batch, head, query).from(key) & 1)) return false;
  }
  if (masking.ranges) {
    const int32_t* const range = masking.ranges.of<int32_t>(batch) + query;
    const int at = masking.key_positions ? masking.key_positions.of<int32_t>(batch)[key] : key;
    if (at < range[0] || at >= range[masking.ranges.columns]) return false;
  }
  return !masking.query_ids ||
         masking.query_ids.of<int32_t>(batch)[query] == masking.key_ids.of<int32_t>(batch)[key];
}

}  // namespace jsa

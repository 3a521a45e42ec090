// Reads a row plan. Every index is checked, so that none can make a kernel leave its buffers.
#pragma once

#include "common/params.h"

namespace jsa {

struct PairRange {
  int begin, end;
};

// One matrix, by query or by key. A token's pairs are numbered through the blocks of its block row,
// so with 1 x 1 blocks a pair's number is its entry's. Without kBlocks, blocks must be 1 x 1.
template <bool kBlocks = true>
class RowWalk {
 public:
  using Place = std::conditional_t<kBlocks, int64_t, int>;

  struct Pair {
    int token;    // on the other axis; -1 if the pair is not kept
    Place place;  // in the matrix's value layout
  };

  JSA_INLINE RowWalk(const RowLists& lists, int64_t matrix)
      : lists_(lists),
        matrix_(matrix),
        offsets_(lists.offsets + matrix * (lists.num_block_rows + 1)),
        indices_(lists.indices + matrix * lists.num_entries) {}

  JSA_INLINE int offset(int block_row) const {
    return within(offsets_[block_row], lists_.num_entries);
  }

  // The numbers of a token's pairs. With kBlocks, a negative token has none.
  JSA_INLINE PairRange pairs(int token) const {
    if (kBlocks && token < 0) return {0, 0};
    const int block_row = token >> own_shift(), begin = offset(block_row);
    return {begin << other_shift(), greater(offset(block_row + 1), begin) << other_shift()};
  }

  // The last block row that starts at or before `entry`.
  JSA_INLINE int block_row_of(int entry) const {
    int block_row = 0;
    for (int above = lists_.num_block_rows; above - block_row > 1;) {
      const int middle = block_row + (above - block_row) / 2;
      (offsets_[middle] <= entry ? block_row : above) = middle;
    }
    return block_row;
  }

  // As block_row_of, but with no search if all block rows are equally long, as top-k lists are.
  JSA_INLINE int block_row_near(int entry) const {
    const int guess = lesser(entry / greater(lists_.num_entries / lists_.num_block_rows, 1),
                             lists_.num_block_rows - 1);
    return offsets_[guess] <= entry && entry < offsets_[guess + 1] ? guess : block_row_of(entry);
  }

  JSA_INLINE Pair pair(int token, int number) const {
    if (!kBlocks || lists_.are_single_pairs()) {
      return {checked(indices_[number], lists_.other_tokens), place_of(number)};
    }
    Pair found = in_block(token, number);
    if (token >= lists_.own_tokens || !(kept_bits(found.place) & 1)) found.token = -1;
    return found;
  }

  // As `pair`, but ignoring both the block's bit mask and the end of the owned axis.
  JSA_INLINE Pair in_block(int token, int number) const {
    const int own_shift = this->own_shift(), other_shift = this->other_shift();
    const int entry = number >> other_shift;
    const int own = token & ((1 << own_shift) - 1), other = number & ((1 << other_shift) - 1);
    const int block = checked(indices_[entry], ((lists_.other_tokens - 1) >> other_shift) + 1);
    const int inside =
        lists_.own == Axis::kQuery ? own << other_shift | other : other << own_shift | own;
    return {block < 0 ? -1 : checked(block << other_shift | other, lists_.other_tokens),
            Place{place_of(entry)} << lists_.block_shift() | inside};
  }

  // The block's mask from `place` to the next multiple of 8 places, in the lowest bits.
  JSA_INLINE uint32_t kept_bits(int64_t place) const {
    if (!lists_.slots) return ~0u;
    const int slot = lists_.slots[matrix_ * lists_.num_entries + (place >> lists_.block_shift())];
    if (slot < 0) return ~0u;
    const int inside = place & ((1 << lists_.block_shift()) - 1);
    const int64_t table_row = matrix_ * lists_.num_slots + lesser(slot, lists_.num_slots - 1);
    return lists_.bits[table_row * lists_.words_per_block() + inside / 32] >> inside % 32;
  }

  // By query: a bit for each of the eight pairs from `first` on, set if it is kept. `first` comes
  // from `in_block`.
  JSA_INLINE uint32_t kept_run(int token, Pair first) const {
    if (first.token < 0 || token >= lists_.own_tokens) return 0;
    return kept_bits(first.place) & ((1u << lesser(lists_.other_tokens - first.token, 8)) - 1);
  }

  // Calls `visit(place)` for the padding: the entries that no block row covers. The places are
  // divided among `workers` callers.
  template <typename Visit>
  JSA_INLINE void for_each_uncovered(int64_t worker, int64_t workers, Visit visit) const {
    const int shift = own_shift() + other_shift(), first = offset(0);
    const int covered = greater(offset(lists_.num_block_rows) - first, 0);
    for (int64_t i = worker; i < int64_t{lists_.num_entries - covered} << shift; i += workers) {
      const int entry = (i >> shift) + (i >> shift < first ? 0 : covered);
      visit(int64_t{place_of(entry)} << shift | (i & ((1 << shift) - 1)));
    }
  }

  // The entry's block row in the transpose, or `other_block_rows` for padding.
  JSA_INLINE int block_column(int entry, int other_block_rows) const {
    const bool covered = offset(0) <= entry && entry < offset(lists_.num_block_rows);
    return covered && checked(indices_[entry], other_block_rows) >= 0 ? indices_[entry]
                                                                      : other_block_rows;
  }

  JSA_INLINE int place_of(int entry) const {
    if (!lists_.places) return entry;
    return within(lists_.places[matrix_ * lists_.num_entries + entry], lists_.num_entries - 1);
  }

 private:
  JSA_INLINE int own_shift() const { return kBlocks ? lists_.own_shift : 0; }
  JSA_INLINE int other_shift() const { return kBlocks ? lists_.other_shift : 0; }

  JSA_INLINE static int within(int value, int most) { return lesser(greater(value, 0), most); }

  JSA_INLINE static int checked(int index, int count) {
    return static_cast<unsigned>(index) < static_cast<unsigned>(count) ? index : -1;
  }

  const RowLists& lists_;
  int64_t matrix_;
  const int32_t *offsets_, *indices_;
};

}  // namespace jsa

// Assigns the gathering kernels' work to thread blocks. Each owns rows that share one list: a block
// row's queries in all heads with the same list and keys (GQA packing), or a block row's keys.
#pragma once

#include "cuda/device/chunks.cuh"
#include "cuda/device/fragment.cuh"
#include "cuda/workspace.h"

namespace jsa::cuda::gathered {

// A thread block's rows. Each head has 2^shift of them, one for each token of the block row.
struct Owned {
  int batch, first_head;  // of the owned tensors
  int first_token, first_row, rows, shift, tokens;
  // By key: the query heads whose lists it walks, and its chunk (see Chunks), or -1 for none.
  int first_listed = first_head, num_listed = 1, chunk = -1;

  // -1 for a row that is padding.
  JSA_DEVICE int token(int row) const {
    const int token = first_token + ((first_row + row) & ((1 << shift) - 1));
    return first_row + row < rows && token < tokens ? token : -1;
  }

  JSA_DEVICE int head(int row) const { return first_head + ((first_row + row) >> shift); }

  // The row's offset within a block of the value layout.
  JSA_DEVICE int place(int row, int other_shift) const {
    return ((first_row + row) & ((1 << shift) - 1)) << other_shift;
  }

  // Where a row is loaded from and where its results go, which differ in OwnedQueries.
  JSA_DEVICE int address(int row) const { return token(row); }
  JSA_DEVICE const Owned& results() const { return *this; }
  JSA_DEVICE static const AttentionState& state(const AttentionState& whole) { return whole; }
  JSA_DEVICE static bool takes_sinks() { return true; }
};

// What a pass reads if its thread blocks own queries, or keys.
template <Axis kOwn>
struct Side {
  using Params = RowParams;
  JSA_INLINE static const RowLists& lists(const Params& p) { return p.by_query; }
  JSA_INLINE static const BlockRowOrder& order(const Params& p) { return p.query_order; }
};

template <>
struct Side<Axis::kKey> {
  using Params = RowBackwardParams;
  JSA_INLINE static const RowLists& lists(const Params& p) { return p.by_key; }
  JSA_INLINE static const BlockRowOrder& order(const Params& p) { return p.key_order; }
};

template <Axis kOwn, int kRows, bool kMasked>
class Walk;

// Numbers the thread blocks: all heads' heavy block rows first, then the rest head by head.
template <Axis kOwn>
class Schedule : Side<kOwn> {
  using Params = typename Side<kOwn>::Params;

 public:
  Schedule(const Params& p, int rows_per_block)
      : heads_per_block_(kOwn == Axis::kKey ? 1 : heads_together(p)),
        query_heads_per_head_(kOwn == Axis::kKey ? p.group.value() : 1),
        rows_per_block_(rows_per_block),
        slices_(ceil_div(heads_per_block_ << this->lists(p).own_shift, rows_per_block)),
        sets_(p.query.heads / query_heads_per_head_ / heads_per_block_),
        heavy_block_rows_(greater(this->order(p).heavy, 1)),
        other_block_rows_(greater(this->lists(p).num_block_rows - this->order(p).heavy, 1)) {}

  // For the pass by key, which is launched twice: with `of_chunks` for the chunks of long lists,
  // and then for the block rows. The partial sums are [batch, heads that have a list of their own,
  // count, slices, width].
  Schedule with_chunks(const Params& p, const Scratch& scratch, int width, bool of_chunks) const {
    Schedule other = *this;
    other.chunks_ = Chunks::of(this->lists(p), scratch.data, scratch.chunks, width);
    other.together_ = heads_together(p), other.of_chunks_ = of_chunks;
    return other;
  }

  JSA_INLINE int64_t saved_blocks(const Params& p, int batch, int head = 0, int chunk = 0) const {
    const int64_t list = (int64_t{batch} * p.query.heads + head) / together_;
    return (list * chunks_.count + chunk) * slices_.value();
  }

  // Calls `visit(sums)` for the chunk that a block is to save, or for those that it is to add.
  template <typename Visit>
  JSA_DEVICE void for_each_chunk(const Params& p, const Owned& owned, Visit visit) const {
    const RowLists& lists = this->lists(p);
    JSA_LOOP
    for (int n = 0; chunks_.count && n < owned.num_listed; n += together_) {
      const int head = owned.first_listed + n;
      const RowWalk<> walk(lists, lists.matrix(owned.batch, head));
      const PairRange range = of_chunks_ ? PairRange{owned.chunk, owned.chunk + 1}
                                         : chunks_.later(walk.pairs(owned.first_token));
      JSA_LOOP
      for (int chunk = range.begin; chunk < range.end; ++chunk) {
        const int64_t block = saved_blocks(p, owned.batch, head, chunk) + int(blockIdx.x) % slices_;
        visit(static_cast<float*>(chunks_.sums) + block * chunks_.width);
      }
    }
  }

  int64_t blocks(const Params& p) const {
    if (of_chunks_) return saved_blocks(p, p.batch);
    return int64_t{p.batch} * sets_.value() * this->lists(p).num_block_rows * slices_.value();
  }

  // The rows of this thread block.
  template <int>
  JSA_DEVICE Owned own(const Params& p) const {
    if (kOwn == Axis::kKey && of_chunks_) return own_chunk(p);
    const RowLists& lists = this->lists(p);
    const BlockRowOrder& order = this->order(p);
    const int block = blockIdx.x, all_heavy = p.batch * sets_.value() * order.heavy;
    const bool is_heavy = block / slices_ < all_heavy;
    const int index = block / slices_ - (is_heavy ? 0 : all_heavy);
    const Divisor& block_rows = is_heavy ? heavy_block_rows_ : other_block_rows_;
    const int batch = index / block_rows / sets_,
              head = index / block_rows % sets_ * heads_per_block_;
    const int rank = index % block_rows + (is_heavy ? 0 : order.heavy);
    // With no order, guess that the pattern is causal, and start with its longest block rows.
    int block_row = kOwn == Axis::kQuery ? lists.num_block_rows - 1 - rank : rank;
    if (order.block_rows) {
      block_row = order.block_rows.of<int32_t>(batch, head * query_heads_per_head_)[rank];
      block_row = lesser(greater(block_row, 0), lists.num_block_rows - 1);
    }
    return {batch,
            head,
            block_row << lists.own_shift,
            block % slices_ * rows_per_block_,
            heads_per_block_ << lists.own_shift,
            lists.own_shift,
            lists.own_tokens,
            head * (kOwn == Axis::kKey ? query_heads_per_head_ : 1),
            kOwn == Axis::kKey ? query_heads_per_head_ : 1};
  }

  template <int kRows, bool kMasked>
  JSA_DEVICE Walk<kOwn, kRows, kMasked> walk(const Params& p, const Owned& owned) const {
    return {p, owned, &chunks_};
  }

 private:
  // `num_listed` is 0 if the chunk starts in a block row that is too short to be split.
  JSA_DEVICE Owned own_chunk(const Params& p) const {
    const RowLists& lists = this->lists(p);
    const int block = blockIdx.x, chunk = block / slices_ % chunks_.count;
    const int list = block / slices_ / chunks_.count, lists_per_example = p.query.heads / together_;
    const int batch = list / lists_per_example, head = list % lists_per_example * together_;
    const RowWalk<> walk(lists, lists.matrix(batch, head));
    const int token = walk.block_row_of(chunks_.first_entry(lists, chunk)) << lists.own_shift;
    const PairRange later = chunks_.later(walk.pairs(token));
    return {batch,
            p.key_head(head),
            token,
            block % slices_ * rows_per_block_,
            1 << lists.own_shift,
            lists.own_shift,
            lists.own_tokens,
            head,
            later.begin <= chunk && chunk < later.end ? together_ : 0,
            chunk};
  }

  Chunks chunks_{};
  int together_ = 1;
  bool of_chunks_ = false;
  int heads_per_block_, query_heads_per_head_, rows_per_block_;
  Divisor slices_, sets_, heavy_block_rows_, other_block_rows_;
};

}  // namespace jsa::cuda::gathered

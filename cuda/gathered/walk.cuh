// The work of the gathering kernels. A thread block owns rows that share one list of blocks: a
// line's queries in all heads that read the same list and keys, or a line's keys. It streams the
// listed tokens, a step's worth at a time, wherever they lie.
#pragma once

#include "common/masking.h"
#include "common/row_walk.h"
#include "cuda/device/fragment.cuh"
#include "cuda/launch.h"

namespace jsa::cuda::gathered {

// A thread block's rows, numbered through the tokens and then the heads.
struct Owned {
  int batch, first_head;  // of the owned tensors
  int first_token, first_row, rows, shift, tokens;

  // Or -1.
  JSA_DEVICE int token(int row) const {
    const int token = first_token + ((first_row + row) & ((1 << shift) - 1));
    return first_row + row < rows && token < tokens ? token : -1;
  }

  JSA_DEVICE int head(int row) const { return first_head + ((first_row + row) >> shift); }
};

// What a pass reads if its thread blocks own queries, or keys.
template <Axis kOwn>
struct Side {
  using Params = RowParams;
  JSA_INLINE static const RowLists& lists(const Params& p) { return p.by_query; }
  JSA_INLINE static const LineOrder& order(const Params& p) { return p.query_order; }
};

template <>
struct Side<Axis::kKey> {
  using Params = RowBackwardParams;
  JSA_INLINE static const RowLists& lists(const Params& p) { return p.by_key; }
  JSA_INLINE static const LineOrder& order(const Params& p) { return p.key_order; }
};

// Numbers the thread blocks: all heads' heavy lines first, then the rest head by head.
template <Axis kOwn>
class Shares : Side<kOwn> {
  using Params = typename Side<kOwn>::Params;

 public:
  Shares(const Params& p, int rows_per_block)
      : heads_per_block_(kOwn == Axis::kKey ? 1 : heads_together(p)),
        query_heads_per_head_(kOwn == Axis::kKey ? p.group.value() : 1),
        rows_per_block_(rows_per_block),
        slices_(ceil_div(heads_per_block_ << this->lists(p).own_shift, rows_per_block)),
        sets_(p.query.heads / query_heads_per_head_ / heads_per_block_),
        heavy_lines_(greater(this->order(p).heavy, 1)),
        other_lines_(greater(this->lists(p).num_lines - this->order(p).heavy, 1)) {}

  int64_t blocks(const Params& p) const {
    return int64_t{p.batch} * sets_.value() * this->lists(p).num_lines * slices_.value();
  }

  JSA_DEVICE Owned own(const Params& p) const {
    const RowLists& lists = this->lists(p);
    const LineOrder& order = this->order(p);
    const int block = blockIdx.x, all_heavy = p.batch * sets_.value() * order.heavy;
    const bool is_heavy = block / slices_ < all_heavy;
    const int index = block / slices_ - (is_heavy ? 0 : all_heavy);
    const Divisor& lines = is_heavy ? heavy_lines_ : other_lines_;
    const int batch = index / lines / sets_, head = index / lines % sets_ * heads_per_block_;
    const int rank = index % lines + (is_heavy ? 0 : order.heavy);
    // With no order, the guess is that the pattern is causal.
    int line = kOwn == Axis::kQuery ? lists.num_lines - 1 - rank : rank;
    if (order.lines) {
      line = order.lines.of<int32_t>(batch, head * query_heads_per_head_)[rank];
      line = lesser(greater(line, 0), lists.num_lines - 1);
    }
    return {batch,
            head,
            line << lists.own_shift,
            block % slices_ * rows_per_block_,
            heads_per_block_ << lists.own_shift,
            lists.own_shift,
            lists.own_tokens};
  }

 private:
  int heads_per_block_, query_heads_per_head_, rows_per_block_;
  Divisor slices_, sets_, heavy_lines_, other_lines_;
};

// Lane l of every warp knows streamed rows l, l + 32 and so on.
template <int kRows>
struct Step {
  int tokens[kRows / 32];  // or -1
  int slots[kRows / 32];   // of their blocks' masks, or -1
  int head;                // of the queries
  bool is_partial;         // some of its pairs are dropped
};

template <Axis kOwn, int kRows>
class Walk {
 public:
  JSA_DEVICE Walk(const typename Side<kOwn>::Params& p, const Owned& owned)
      : lists_(Side<kOwn>::lists(p)), owned_(owned), is_causal_(p.masking.is_causal) {
    const int heads = kOwn == Axis::kKey ? p.group.value() : 1;
    head_ = owned.first_head * heads, last_head_ = head_ + heads - 1;
    open_list();
    fetch();
  }

  // Skips steps that are all padding.
  JSA_DEVICE bool next(Step<kRows>& step) {
    while (fetched_.head >= 0) {
      step = fetched_;
      bool any = false, is_partial = false;
      JSA_UNROLL
      for (int i = 0; i < kRows / 32; ++i) {
        const unsigned block = step.tokens[i], last = lists_.other_tokens - 1;
        const unsigned token = block << lists_.other_shift | inside(number(i) - kRows);
        const bool is_kept = block <= last >> lists_.other_shift && token <= last;
        step.tokens[i] = is_kept ? static_cast<int>(token) : -1;
        any |= is_kept;
        is_partial |= !is_kept || is_cut(step, i);
      }
      fetch();
      step.is_partial = __any_sync(kAllLanes, is_partial);
      if (__any_sync(kAllLanes, any)) return true;
    }
    return false;
  }

  // Sets the scores of dropped pairs to -inf, in a fragment that starts at `first_row`.
  JSA_DEVICE void drop_others(float (&scores)[kRows / 2], const Step<kRows>& step,
                              int first_row) const {
    if (__builtin_expect(!step.is_partial, true)) return;
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      const uint32_t rows = step.tokens[i] < 0 ? 0
                            : is_cut(step, i)  ? kept_rows(step, i, first_row)
                                               : ~0u;
      __syncwarp();
      JSA_UNROLL
      for (int n = 0; n < 8; ++n) {
        const int entry = n / 2 * 4 + n % 2;
        const uint32_t bits = __shfl_sync(kAllLanes, rows, fragment_column(entry)) >> lane() / 4;
        if (!(bits & 1)) scores[16 * i + entry] = -INFINITY;
        if (!(bits & 256)) scores[16 * i + entry + 2] = -INFINITY;
      }
    }
  }

 private:
  JSA_DEVICE int inside(int number) const { return number & ((1 << lists_.other_shift) - 1); }

  // Of this lane's i-th pair in the step to be fetched.
  JSA_DEVICE int number(int i) const { return range_.begin + 32 * i + threadIdx.x % 32; }

  JSA_DEVICE void open_list() {
    matrix_ = lists_.matrix(owned_.batch, head_);
    range_ = RowWalk<>(lists_, matrix_).pairs(owned_.first_token);
    indices_ = lists_.indices + matrix_ * lists_.num_entries;
  }

  // Starts to load the blocks of the step after the next. `tokens` holds their indices meanwhile.
  JSA_DEVICE void fetch() {
    while (kOwn == Axis::kKey && range_.begin >= range_.end && head_ < last_head_) {
      ++head_;
      open_list();
    }
    fetched_.head = range_.begin < range_.end ? head_ : -1;
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      const int entry = number(i) >> lists_.other_shift;
      fetched_.tokens[i] = number(i) < range_.end ? __ldg(indices_ + entry) : -1;
      fetched_.slots[i] = -1;
    }
    if (lists_.slots) {
      const int32_t* const slots = lists_.slots + matrix_ * lists_.num_entries;
      JSA_UNROLL
      for (int i = 0; i < kRows / 32; ++i) {
        const int entry = number(i) >> lists_.other_shift;
        if (number(i) < range_.end)
          fetched_.slots[i] = slots[RowWalk<>(lists_, matrix_).place_of(entry)];
      }
    }
    range_.begin += kRows;
  }

  JSA_DEVICE bool is_cut(const Step<kRows>& step, int i) const {
    const int ahead = step.tokens[i] - owned_.first_token;
    const bool crosses = kOwn == Axis::kQuery ? ahead > 0 : ahead < (1 << owned_.shift) - 1;
    return step.slots[i] >= 0 || (is_causal_ && crosses);
  }

  // A bit for each row of a fragment: it keeps its pair with this lane's i-th token.
  JSA_DEVICE uint32_t kept_rows(const Step<kRows>& step, int i, int first_row) const {
    const int token = step.tokens[i], slot = lesser(step.slots[i], lists_.num_slots - 1);
    const uint32_t* const bits =
        lists_.bits + (lists_.matrix(owned_.batch, step.head) * lists_.num_slots + slot) *
                          lists_.words_per_block();
    uint32_t kept = 0;
    _Pragma("unroll 4")
    for (int row = 0; row < 16; ++row) {
      const int own = (owned_.first_row + first_row + row) & ((1 << owned_.shift) - 1);
      const int place = kOwn == Axis::kQuery ? own << lists_.other_shift | inside(token)
                                             : inside(token) << owned_.shift | own;
      const int ahead = token - owned_.first_token - own;
      const bool is_future = is_causal_ && (kOwn == Axis::kQuery ? ahead > 0 : ahead < 0);
      kept |= ((slot < 0 ? 1 : __ldg(bits + place / 32) >> place % 32 & 1) & !is_future) << row;
    }
    return kept;
  }

  const RowLists& lists_;
  const Owned& owned_;
  const bool is_causal_;
  int head_, last_head_;
  int64_t matrix_;
  const int32_t* indices_;
  PairRange range_;
  Step<kRows> fetched_;
};

}  // namespace jsa::cuda::gathered

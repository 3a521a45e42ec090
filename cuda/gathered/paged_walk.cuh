// The gathering kernels' schedule and walk for paged_attention. A thread block owns a work item's
// queries, in the heads that share their keys, and walks one split of those keys. Each split gets a
// partial result, and merge_entries.cu merges a query's.
#pragma once

#include "common/paged.h"
#include "cuda/gathered/walk.cuh"

namespace jsa::cuda::gathered {

// Its `tokens` are the keys' positions in their sequence.
template <int kRows>
struct PagedStep : Step<kRows> {
  int addresses[kRows / 32];  // slots of the cache, or -1
  float key_scales[kRows / 32], value_scales[kRows / 32];
  const uint32_t* bits;  // the first query's words for these keys, or null if the plan keeps all
};

// The counterpart of Owned. Each query has a row for each of `together` heads.
struct OwnedQueries {
  int batch, first_head, first_row;
  Divisor together;
  jsa::WorkItem item;
  int split, splits;
  int first_partial;  // that of the item's first query, whose splits are adjacent

  JSA_DEVICE int query(int row) const { return (first_row + row) / together; }
  JSA_DEVICE int token(int row) const {
    return query(row) < item.count ? item.first + query(row) : -1;
  }
  JSA_DEVICE int head(int row) const { return first_head + (first_row + row) % together; }

  struct Results {
    int batch;
    const OwnedQueries& owned;

    JSA_DEVICE int token(int row) const {
      const int query = owned.query(row);
      return query < owned.item.count ? owned.first_partial + query * owned.splits + owned.split
                                      : -1;
    }
    JSA_DEVICE int head(int row) const { return owned.head(row); }
  };

  JSA_DEVICE Results results() const { return {batch, *this}; }
};

// One head's scales of the key or value pages.
class PageScales {
 public:
  JSA_DEVICE PageScales(const PagedParams::Pages& pages, int batch, int key_head)
      : pages_(pages),
        start_(pages.scales.row<float>(batch, 0, key_head / pages.heads_per_scale)) {}

  JSA_DEVICE bool are_ones() const { return pages_.scales.tokens == 1 && __ldg(start_) == 1; }

  JSA_DEVICE float of(int slot) const {
    return slot < 0 ? 1
                    : __ldg(start_ + slot / pages_.slots_per_scale * pages_.scales.token_stride());
  }

 private:
  const PagedParams::Pages& pages_;
  const float* const start_;
};

// The counterpart of Walk. It numbers an item's keys through its runs of tiles, or through its
// list, which counts as one run. The splits divide those numbers evenly, in whole tiles.
template <int kRows>
class PagedWalk {
 public:
  JSA_DEVICE PagedWalk(const PagedParams& p, const OwnedQueries& owned)
      : p_(p), owned_(owned), limit_(p.limit(owned.item)) {
    if (!p.entry_width) {
      const int32_t* const offsets = p.offsets.of<int32_t>(owned.batch, owned.first_head);
      const int block_row = p.offsets.column(owned.item.block_row);
      run_ = greater(offsets[block_row], 0);
      end_run_ = lesser(offsets[p.offsets.column(block_row + 1)], p.runs.rows);
    }
    int64_t tiles = 0;
    JSA_LOOP
    for (int n = run_; n < end_run_; ++n) tiles += ceil_div(stretch(n).size, kTile);
    tiles = lesser<int64_t>(tiles, INT32_MAX / kTile);
    const int each = ceil_div<int>(tiles, owned.splits);
    tiles_to_skip_ = lesser<int64_t>(int64_t{each} * owned.split, tiles), tiles_left_ = each;
    fetch();
  }

  // Skips steps that keep no pair.
  JSA_DEVICE bool next(PagedStep<kRows>& step) {
    const int key_head = p_.key_head(owned_.first_head);
    while (fetched_.head >= 0) {
      step = fetched_;
      bool any = false, is_partial = step.bits || Program::kKeeps;
      JSA_UNROLL
      for (int i = 0; i < kRows / 32; ++i) {
        const int slot = step.addresses[i] = p_.slot(step.addresses[i], greater(step.tokens[i], 0));
        if (slot < 0) step.tokens[i] = -1;
        step.key_scales[i] = PageScales(p_.key_pages, owned_.batch, key_head).of(slot);
        step.value_scales[i] = PageScales(p_.value_pages, owned_.batch, key_head).of(slot);
        any |= slot >= 0;
        is_partial |= unsigned(step.tokens[i]) > last_kept(0);
      }
      fetch();
      step.is_partial = __any_sync(kAllLanes, is_partial);
      if (__any_sync(kAllLanes, any)) return true;
    }
    return false;
  }

  JSA_DEVICE KeptEntries<kRows> kept(const PagedStep<kRows>& step, int first_row) const {
    if (__builtin_expect(!step.is_partial, true)) return {};
    Words<kRows / 32> words[2];
    unsigned last[2];
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int query =
          lesser(owned_.query(not_hoisted(first_row) + fragment_row(half)), owned_.item.count - 1);
      last[half] = last_kept(query);
      JSA_UNROLL
      for (int i = 0; i < kRows / 32; ++i)
        words[half].word[i] = step.bits ? __ldg(step.bits + query * kWordsPerRow + i) : ~0u;
    }
    KeptEntries<kRows> kept(words);
    kept.narrow([&](int i) {
      const unsigned position = __shfl_sync(kAllLanes, step.tokens[i / 16], fragment_column(i));
      return position <= last[half_of(i)];
    });
    return kept;
  }

 private:
  struct Stretch {
    int first, size, slot;
  };

  // As an unsigned number, a position of -1 is above it.
  JSA_DEVICE unsigned last_kept(int query) const {
    return p_.masking.is_causal ? owned_.item.position + query : INT32_MAX;
  }

  JSA_DEVICE Stretch stretch(int number) const {
    if (p_.entry_width) return {0, limit_ > 0 ? p_.lists.columns * p_.entry_width : 0, -1};
    const int32_t* const run =
        p_.runs.of<int32_t>(owned_.batch, owned_.first_head) + p_.runs.index(number, 0);
    const int first = lesser(greater(run[0], 0), ceil_div(limit_, kTile)) * kTile;
    const int size =
        lesser<int64_t>(int64_t{greater(run[1], 0)} * kTile, greater(limit_ - first, 0));
    return {first, size, run[2]};
  }

  // Prefetches a step's pages into `fetched_.addresses`; `next` turns them into slots.
  JSA_DEVICE void fetch() {
    while (number_ >= end_ && run_ < end_run_ && tiles_left_ > 0) {
      const Stretch keys = stretch(run_++);
      const int tiles = ceil_div(keys.size, kTile), skipped = lesser(tiles_to_skip_, tiles);
      const int taken = lesser(tiles - skipped, tiles_left_);
      tiles_to_skip_ -= skipped, tiles_left_ -= taken, slot_ = keys.slot;
      number_ = keys.first + skipped * kTile;
      end_ = lesser(keys.first + keys.size, number_ + taken * kTile);
    }
    fetched_.head = number_ < end_ ? owned_.first_head : -1;
    if (fetched_.head < 0) return;
    const jsa::WorkItem& item = owned_.item;
    fetched_.bits =
        slot_ < 0 ? nullptr
                  : p_.bits_of(owned_.batch, owned_.first_head, item, slot_) + number_ % kTile / 32;
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      const int number = number_ + 32 * i + threadIdx.x % 32;
      int position = number >= end_ ? -1 : p_.entry_width ? listed(number) : number;
      if (fetched_.bits && !(kept_by_any(i) >> threadIdx.x % 32 & 1)) position = -1;
      fetched_.tokens[i] = position;
      fetched_.addresses[i] = position < 0 ? -1 : p_.page(owned_.batch, item.sequence, position);
    }
    number_ += kRows;
  }

  // An entry's width is a power of two.
  JSA_DEVICE int listed(int number) const {
    const int32_t* const lists = p_.lists.of<int32_t>(owned_.batch, owned_.first_head);
    const int shift = __ffs(p_.entry_width) - 1;
    const int64_t block = __ldg(lists + p_.lists.index(owned_.item.block_row, number >> shift));
    const int64_t position = block * p_.entry_width + (number & (p_.entry_width - 1));
    return position >= 0 && position < lesser(limit_, p_.listed_keys) ? position : -1;
  }

  // Of the i-th 32 keys being fetched, those that some query keeps. The others may hold NaN.
  JSA_DEVICE uint32_t kept_by_any(int i) const {
    uint32_t word = 0;
    JSA_LOOP
    for (int query = threadIdx.x % 32; query < owned_.item.count; query += 32) {
      const int ahead = lesser<int>(last_kept(query) - (number_ + 32 * i), 31);
      word |= __ldg(fetched_.bits + query * kWordsPerRow + i) & low_bits(ahead + 1);
    }
    return __reduce_or_sync(kAllLanes, word);
  }

  const PagedParams& p_;
  const OwnedQueries& owned_;
  const int limit_;
  int run_ = 0, end_run_ = 1, tiles_to_skip_, tiles_left_;
  int number_ = 0, end_ = 0, slot_ = -1;
  PagedStep<kRows> fetched_;
};

// The counterpart of Schedule. The heads vary fastest, since they read the same pages.
struct PagedSchedule {
  Divisor together, slices, sets, tasks;  // an item's rows may take several thread blocks: slices

  // A thread block that has no rows ends here.
  template <int kOwnRows>
  JSA_DEVICE OwnedQueries own(const PagedParams& p) const {
    const int block = blockIdx.x, set = block / slices, task = set / sets, batch = task / tasks;
    const int32_t* const row = p.tasks.of<int32_t>(batch) + 2 * (task % tasks);
    const jsa::WorkItem item = p.item(batch, p.items.row(row[0]));
    const int32_t* const partials = p.partials.of<int32_t>(batch);
    const int first = partials[item.first], split = row[1], first_row = block % slices * kOwnRows;
    const int64_t splits = int64_t{partials[p.partials.column(item.first + 1)]} - first;
    const bool fits =
        first >= 0 && split >= 0 && split < splits && first + splits * item.count <= p.out.tokens;
    if (row[0] >= p.items.rows || first_row / together >= item.count || !fits)
      asm volatile("exit;");
    return {batch, set % sets * together.value(), first_row, together, item, split, int(splits),
            first};
  }

  template <int kRows, bool>
  JSA_DEVICE PagedWalk<kRows> walk(const PagedParams& p, const OwnedQueries& owned) const {
    return {p, owned};
  }
};

}  // namespace jsa::cuda::gathered

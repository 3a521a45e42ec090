// Attention over pages; jax_sparse_attn/_backends/paged_operands.py describes the operands.
#pragma once

#include "common/params.h"

namespace jsa {

enum class PageType { kAsQuery, kFloat8, kInt8 };

// Adjacent queries of one sequence, in one block row of the pattern.
struct WorkItem {
  int32_t first, count;
  int32_t sequence, position, length;  // the position is the first query's
  int32_t block_row;
};

// A token of `key` or `value` is a slot of the cache: page * page_size + the offset in the page.
struct PagedParams : Problem {
  struct Pages {
    PageType type;
    Tensor scales;
    Divisor slots_per_scale, heads_per_scale;
  } key_pages, value_pages;
  Divisor page_size;
  Table page_table, items;
  int item_height, heads_together;
  // If `entry_width` is not 0, the pattern is `lists`, in which an entry names that many keys.
  // Otherwise it is a tile plan: `offsets`, `runs` and `bits`.
  int entry_width, listed_keys;
  Table lists, offsets, runs, bits;

  // `attention`'s call in these terms: each example is a sequence with one page. It has neither a
  // page table nor items, and only such a call has Masking's tables.
  static PagedParams of(const AttentionParams& call) {
    constexpr int kRowsInItem = 64;  // BLOCK_ROWS in _backends/split_scratch.py
    PagedParams p{};
    static_cast<Problem&>(p) = call;
    const TileLists& lists = call.by_query;
    p.page_size = Divisor(call.key.tokens), p.bits = lists.bits;
    p.offsets = {lists, const_cast<int32_t*>(lists.offsets), 1, lists.num_block_rows + 1};
    p.runs = {lists, const_cast<Run*>(lists.runs), lists.num_runs, sizeof(Run) / sizeof(int32_t)};
    p.heads_together = gcd(call.group.value(), lists.group.value());
    if (const Table& codes = call.masking.by_query.codes)
      p.heads_together = gcd(p.heads_together, codes.group.value());
    p.item_height = 1;
    while (p.item_height < call.query.places() &&
           2 * p.item_height * p.heads_together <= kRowsInItem)
      p.item_height *= 2;
    return p;
  }

  int num_items() const { return items ? items.rows : ceil_div(query.places(), item_height); }

  // Clamped, so that the item's queries exist and its keys have an entry in the page table.
  JSA_INLINE WorkItem item(int batch_index, int number) const {
    if (!items) {
      const int first = number * item_height, count = lesser(item_height, query.places() - first);
      return {first, count, 0, first, key.tokens, first / kTile};
    }
    WorkItem x = reinterpret_cast<const WorkItem*>(items.of<int32_t>(batch_index))[number];
    x.first = lesser(greater(x.first, 0), query.tokens);
    x.count = lesser(x.count, lesser(item_height, query.tokens - x.first));
    x.sequence = page_table.row(x.sequence);
    x.length = lesser(greater(x.length, 0), page_table.columns * page_size.value());
    x.position = lesser(greater(x.position, 0), x.length);
    return x;
  }

  // The position must be below its sequence's length.
  JSA_INLINE int page(int batch_index, int sequence, int position) const {
    return page_table.of<int32_t>(batch_index)[page_table.index(sequence, position / page_size)];
  }

  // -1 if the page is evicted.
  JSA_INLINE int slot(int page, int position) const {
    const bool is_listed = page >= 0 && page < key.tokens / page_size;
    return is_listed ? page * page_size.value() + position % page_size : -1;
  }

  // The position after the last key that one of the item's queries may keep.
  JSA_INLINE int limit(const WorkItem& item) const {
    return masking.is_causal ? lesser(item.length, item.position + item.count) : item.length;
  }

  // The first query's row in one of the plan's bit masks.
  JSA_INLINE const uint32_t* bits_of(int batch_index, int head, const WorkItem& item,
                                     int slot) const {
    const int first_row = lesser(item.position % kTile, kTile - item.count);
    return bits.of<uint32_t>(batch_index, head) + bits.index(slot, first_row * kWordsPerRow);
  }
};

}  // namespace jsa

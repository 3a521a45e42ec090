// The tile scheduler: divides a call into work items, and walks an item's tiles in steps.
#pragma once

#include "common/program.h"
#include "common/tile_walk.h"
#include "cuda/workspace.h"

namespace jsa::cuda {

// The tokens that a thread block owns (queries, or keys in the pass by key), and the query heads
// whose tiles it visits. Tokens of the other axis are streamed past them.
struct WorkItem {
  int batch, first_head, num_heads, own_start;
};

// Numbers the work items. Heads are taken in sections whose streamed operands fit in L2 together,
// and within a section the longest block rows go first.
struct Schedule {
  int num_items;
  Divisor heads;       // per example: query heads by query, heads of d_key by key
  int heads_per_item;  // query heads
  int own_rows;        // places in an item
  Divisor items_per_block_row;
  // In heads, counted across examples. The last section may be smaller.
  Divisor section_size, last_section_size;
  Divisor block_rows_per_section;
  // Examples that read the same large table (a bias per head, say) are scheduled side by side, so
  // that they find it in L2. This is the batch size in that case, and otherwise 1.
  Divisor side_by_side;

  template <Axis kOwn>
  static Schedule make(const AttentionParams& p, int l2_bytes, int heads, int own_rows) {
    const int64_t row_bytes = int64_t{p.key.width + p.value.width} * element_bytes(p.dtype);
    // The bytes streamed per head: a GQA group shares keys and values; queries add a float32 dQ.
    const int64_t head_bytes = kOwn == Axis::kQuery ? row_bytes * p.key.tokens * p.key.heads / heads
                                                    : (row_bytes + 4 * p.query.width) *
                                                          p.query.tokens * (p.query.heads / heads);
    const int64_t all_heads = int64_t{p.batch} * heads;
    const int64_t fitting = greater<int64_t>(l2_bytes / 2 / greater<int64_t>(head_bytes, 1), 1);
    const int64_t section_size = ceil_div(all_heads, ceil_div(all_heads, fitting));
    const int block_rows =
        ceil_div(kOwn == Axis::kQuery ? p.query.places() : p.key.places(), kTile);
    return {static_cast<int>(all_heads * block_rows * (kTile / own_rows)),
            Divisor(heads),
            p.query.heads / heads,
            own_rows,
            Divisor(kTile / own_rows),
            Divisor(section_size),
            Divisor((all_heads - 1) % section_size + 1),
            Divisor(section_size * block_rows),
            Divisor(shares_large_table(p, l2_bytes) ? p.batch : 1)};
  }

  static bool shares_large_table(const AttentionParams& p, int l2_bytes) {
    const ScoreProgram* const program = p.scores.program;
    for (int n = 0; program && n < program->num_tables; ++n) {
      const Table& table = program->tables[n];
      if (table.batch.count == 1 && table.heads > 1 && table.size() > l2_bytes / 8) return true;
    }
    return false;
  }

  __device__ WorkItem item(const AttentionParams& p, const TileLists& lists, int index) const {
    const int slice = index % items_per_block_row;
    const Location at = locate(p, lists, index / items_per_block_row);
    const int number = at.head, head = number / side_by_side;

    WorkItem item;
    item.batch = head / heads + number % side_by_side;
    item.num_heads = heads_per_item;
    item.first_head = head % heads * item.num_heads;
    const int block_row = block_row_by_rank(lists, item.batch, item.first_head, at.rank);
    item.own_start = block_row * kTile + slice * own_rows;
    return item;
  }

  // With one item to a block row: how many of the next items are that row in the next heads.
  __device__ int further_heads(const AttentionParams& p, const TileLists& lists, int index) const {
    const Location at = locate(p, lists, index);
    if (side_by_side.value() > 1) return 0;
    return lesser(at.section_end - at.head, heads.value() - at.head % heads) - 1;
  }

  // Heads are counted across examples, and rank 0 is the longest block row.
  struct Location {
    int head, rank, section_end;
  };

  __device__ Location locate(const AttentionParams& p, const TileLists& lists, int row) const {
    const int section_start = row / block_rows_per_section * section_size.value();
    const bool is_last = section_start + section_size.value() >= p.batch * heads.value();
    const Divisor& size = is_last ? last_section_size : section_size;
    row -= section_start * lists.num_block_rows;
    return {section_start + row % size, row / size, section_start + size.value()};
  }
};

// One iteration of a kernel's main loop: the streamed tokens from `start` on, all in one tile.
struct Step {
  TileMask mask;
  int head, start;
};

template <Axis kOwn, int kStepRows>
class StepWalk {
 public:
  __device__ StepWalk(const AttentionParams& p, const TileLists& lists, const WorkItem& item)
      : p_(p),
        lists_(lists),
        item_(item),
        tiles_(p, lists, item.batch, item.first_head, item.own_start / kTile) {
    step_.head = item.first_head;
    step_.start = -kStepRows;
  }

  __device__ __forceinline__ bool next(Step& step) {
    step_.start += kStepRows;
    const int places = (kOwn == Axis::kQuery ? p_.key : p_.query).places();
    if (kStepRows == kTile || step_.start % kTile == 0 || step_.start >= places) {
      int tile;
      while (!tiles_.next(tile, step_.mask)) {
        if (kOwn == Axis::kQuery || ++step_.head == item_.first_head + item_.num_heads)
          return false;
        tiles_ = TileWalk<kOwn>(p_, lists_, item_.batch, step_.head, item_.own_start / kTile);
      }
      step_.start = tile * kTile;
    }
    step = step_;
    return true;
  }

 private:
  const AttentionParams& p_;
  const TileLists& lists_;
  const WorkItem item_;
  TileWalk<kOwn> tiles_;
  Step step_;
};

}  // namespace jsa::cuda

// What the row engine's passes share: a token gathers the rows that it is paired with, in batches.
#pragma once

#include "common/row_walk.h"
#include "cpu/head_rows.h"

namespace jsa::cpu::JSA_ISA {

struct RowOrigin {
  int batch, token, head;
};

// A task is a stretch of one head's tokens.
struct RowOwners {
  static constexpr int kPerTask = 64;
  int batch, heads, tokens;

  int64_t count_tasks() const { return int64_t{batch} * heads * ceil_div(tokens, kPerTask); }

  template <typename Visit>
  void for_each(int64_t task, Visit visit) const {
    const int per_head = ceil_div(tokens, kPerTask), first = task % per_head * kPerTask;
    const int head = task / per_head % heads, example = task / per_head / heads;
    for (int token = first; token < lesser(first + kPerTask, tokens); ++token)
      visit(RowOrigin{example, token, head});
  }
};

struct Batch {
  static constexpr int kCapacity = 32;
  int count = 0;
  int tokens[kCapacity];
  int64_t places[kCapacity];

  // Collects the pairs of `row` that `take(pair)` accepts, and may renumber, and calls `visit` on
  // each batch.
  template <typename Take, typename Visit>
  JSA_INLINE void for_each(const RowWalk<>& walk, int row, Take take, Visit visit) {
    const PairRange range = walk.pairs(row);
    for (int number = range.begin; number < range.end;) {
      int taken = 0;
      for (; taken < kCapacity && number < range.end; ++number) {
        RowWalk<>::Pair pair = walk.pair(row, number);
        if (take(pair)) tokens[taken] = pair.token, places[taken++] = pair.place;
      }
      if ((count = taken)) visit();
    }
  }
};

}  // namespace jsa::cpu::JSA_ISA

// Split-K, for pages and for decoding in `attention`. A *unit* is a work item's queries in the
// heads that share their keys. A first kernel divides the units into tasks of about equal length,
// each of which takes every n-th of its unit's tiles. A last one merges the partial results of the
// units that were split. Both are in split_keys.cu.
#pragma once

#include "common/paged.h"
#include "cuda/device/fragment.cuh"

namespace jsa::cuda::gathered {

struct alignas(16) Task {
  int unit, split, splits;
  int first_partial;  // that of the unit's first query, whose splits are adjacent
};

// One query of a unit that was split.
struct alignas(16) Merge {
  int unit, token, splits, first_partial;
};

struct alignas(16) SplitCounts {
  int tasks, merges, most_splits;
};

struct Unit {
  int batch, first_head;
  jsa::WorkItem item;
};

// The counterpart of Owned, in schedule.cuh. Each query has a row for each of `together` heads.
struct OwnedQueries : Unit {
  const PagedParams& p;
  const Divisor& together;
  const AttentionState& partials;
  Task task;
  int first_row;

  JSA_DEVICE int query(int row) const { return (first_row + row) / together; }
  JSA_DEVICE int member(int row) const { return (first_row + row) % together; }
  JSA_DEVICE int head(int row) const { return first_head + member(row); }
  JSA_DEVICE bool takes_sinks() const { return task.split == 0; }

  // The query's place, by which the masking and the program know it.
  JSA_DEVICE int token(int row) const {
    return query(row) < item.count ? item.first + query(row) : -1;
  }

  JSA_DEVICE int address(int row) const {
    return token(row) < 0 ? -1 : p.query.address(batch, token(row));
  }

  // The call's own results, or for a unit that is split, rows of `partials`.
  struct Results {
    int batch;
    const OwnedQueries& owned;

    JSA_DEVICE bool are_partial() const { return owned.task.splits > 1; }
    JSA_DEVICE int head(int row) const {
      return are_partial() ? owned.member(row) : owned.head(row);
    }
    JSA_DEVICE int token(int row) const {
      const Task& task = owned.task;
      if (!are_partial() || owned.token(row) < 0) return owned.address(row);
      return task.first_partial + owned.query(row) * task.splits + task.split;
    }
  };

  JSA_DEVICE Results results() const { return {task.splits > 1 ? 0 : batch, *this}; }

  JSA_DEVICE const AttentionState& state(const AttentionState& whole) const {
    return task.splits > 1 ? partials : whole;
  }
};

template <int kRows>
class PagedWalk;

// The counterpart of Schedule. Its arrays are in the scratch memory.
struct SplitSchedule {
  // Units are numbered by example, by item, and then by set of heads: those read the same pages.
  Divisor items, sets, together;
  Divisor slices;  // the thread blocks that a task's rows take
  int units, most_tasks;
  SplitCounts* counts;
  Task* tasks;
  Merge* merges;
  int2* sizes;              // each unit's tiles and queries
  AttentionState partials;  // [partial results, together, width]

  JSA_DEVICE Unit unit(const PagedParams& p, int number) const {
    const int item = number / sets, batch = item / items;
    return {batch, number % sets * together.value(), p.item(batch, item % items)};
  }

  // A thread block that has no rows ends here.
  template <int kOwnRows>
  JSA_DEVICE OwnedQueries own(const PagedParams& p) const {
    const int block = blockIdx.x, first_row = block % slices * kOwnRows;
    if (block / slices >= counts->tasks) asm volatile("exit;");
    const Task task = tasks[block / slices];
    const OwnedQueries owned{unit(p, task.unit), p, together, partials, task, first_row};
    if (owned.token(0) < 0) asm volatile("exit;");
    return owned;
  }

  template <int kRows, bool>
  JSA_DEVICE PagedWalk<kRows> walk(const PagedParams& p, const OwnedQueries& owned) const {
    return {p, owned};
  }
};

}  // namespace jsa::cuda::gathered

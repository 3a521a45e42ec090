// Load balancing for long lists. A long block row's own worker takes only its pairs up to the next
// multiple of the chunk length. An earlier launch gives each further chunk a worker, which finds
// its block row by binary search and saves partial sums; the block row's worker adds those. The
// plan needs no extra arrays for this.
#pragma once

#include "common/row_walk.h"

namespace jsa::cuda {

// Chunk n of a matrix starts at its pair (n + 1) * length.
struct Chunks {
  void* sums;
  int count, width;
  int length;

  static Chunks of(const RowLists& lists, void* sums, int count, int width) {
    const int64_t pairs = int64_t{lists.num_entries} << lists.other_shift;
    return {sums, count, width, static_cast<int>(ceil_div<int64_t>(pairs, count + 1))};
  }

  JSA_INLINE int first_entry(const RowLists& lists, int chunk) const {
    return lesser<int64_t>(int64_t{chunk + 1} * length >> lists.other_shift, INT32_MAX);
  }

  // The chunks that start inside a block row, after its first pair. None unless the block row is
  // over twice the chunk length.
  JSA_INLINE PairRange later(PairRange pairs) const {
    if (!count || (pairs.end - pairs.begin) / 2 <= length) return {0, 0};
    return {pairs.begin / length, (pairs.end - 1) / length};
  }

  // Which of a block row's pairs `chunk` takes. A negative `chunk` is the block row's own worker.
  JSA_INLINE PairRange taken_by(PairRange pairs, int chunk) const {
    if (chunk >= 0) {
      const int begin = (chunk + 1) * length;
      return {begin, begin + lesser(length, pairs.end - begin)};
    }
    const PairRange chunks = later(pairs);
    return {pairs.begin, chunks.begin < chunks.end ? (chunks.begin + 1) * length : pairs.end};
  }
};

}  // namespace jsa::cuda

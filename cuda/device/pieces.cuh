// So that no single worker sets the time, a long list keeps only its pairs up to the next multiple
// of the piece length. An earlier launch gives each further piece its own worker, which finds its
// line by bisection, and the line's worker adds what those saved. That needs nothing from the plan.
#pragma once

#include "common/row_walk.h"

namespace jsa::cuda {

// Piece n of a matrix starts at its pair (n + 1) * length.
struct Pieces {
  void* sums;
  int count, width;
  int length;

  static Pieces of(const RowLists& lists, void* sums, int count, int width) {
    const int64_t pairs = int64_t{lists.num_entries} << lists.other_shift;
    return {sums, count, width, static_cast<int>(ceil_div<int64_t>(pairs, count + 1))};
  }

  JSA_INLINE int first_entry(const RowLists& lists, int piece) const {
    return lesser<int64_t>(int64_t{piece + 1} * length >> lists.other_shift, INT32_MAX);
  }

  // The pieces that start inside a long line, after its first pair.
  JSA_INLINE PairRange later(PairRange pairs) const {
    if (!count || (pairs.end - pairs.begin) / 2 <= length) return {0, 0};
    return {pairs.begin / length, (pairs.end - 1) / length};
  }

  // Of a line's pairs: a piece's, or for a negative one, those that the line keeps.
  JSA_INLINE PairRange share(PairRange pairs, int piece) const {
    if (piece >= 0) {
      const int begin = (piece + 1) * length;
      return {begin, begin + lesser(length, pairs.end - begin)};
    }
    const PairRange pieces = later(pairs);
    return {pairs.begin, pieces.begin < pieces.end ? (pieces.begin + 1) * length : pairs.end};
  }
};

}  // namespace jsa::cuda

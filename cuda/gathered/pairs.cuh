// The pairs of a fragment of gathered blocks, for StepScores.
#pragma once

#include "cuda/device/scores.cuh"
#include "cuda/gathered/walk.cuh"

namespace jsa::cuda::gathered {

// A thread's two rows of a fragment. By query, each may be of another head.
struct OwnRows {
  int tokens[2];  // -1 for padding
  HeadScores<float> heads[2];

  OwnRows() = default;
  JSA_DEVICE OwnRows(const Problem& p, const Tables& tables, const Owned& owned, int first_row) {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = Program::kIsCompiled ? first_row + fragment_row(half) : 0;
      tokens[half] = owned.token(row);
      const int head = lesser(owned.head(row), p.query.heads - 1);
      heads[half] = HeadScores<float>::of(p, tables, owned.batch, head);
    }
  }

  // By key, the head is the step's.
  JSA_DEVICE OwnRows with_head(const HeadScores<float>& head) const {
    OwnRows rows = *this;
    rows.heads[0] = rows.heads[1] = head;
    return rows;
  }
};

// A place with no token is given the first.
template <Axis kOwn, int kRows>
class GatheredPairs {
  static constexpr bool kReadsStreamed =
      kOwn == Axis::kQuery ? Program::kReadsKey : Program::kReadsQuery;

 public:
  static constexpr bool kInOrder = false;

  JSA_DEVICE GatheredPairs(const Tables& tables, const OwnRows& rows, const Step<kRows>& step)
      : tables_(tables), rows_(rows), step_(step) {
    JSA_UNROLL
    for (int n = 0; kReadsStreamed && n < kRows / 4; ++n) {
      const int column = fragment_column(n / 2 * 4 + n % 2);
      streamed_[n] = greater(__shfl_sync(kAllLanes, step.tokens[n / 8], column), 0);
    }
  }

  JSA_DEVICE float scale() const { return rows_.heads[0].scale; }

  JSA_DEVICE Pair at(int entry) const {
    return pair(half_of(entry), streamed_[entry / 4 * 2 + entry % 2]);
  }

  // By the whole warp, whose columns are all among the same 32.
  JSA_DEVICE Pair in_first_row(int column) const {
    const int held = column < 32 ? +step_.tokens[0] : +step_.tokens[kRows / 32 - 1];
    return pair(0, greater(__shfl_sync(kAllLanes, held, column), 0));
  }

 private:
  JSA_DEVICE Pair pair(int half, int streamed) const {
    const int own = greater(rows_.tokens[half], 0);
    return {tables_, rows_.heads[half].matrices, kOwn == Axis::kQuery ? own : streamed,
            kOwn == Axis::kQuery ? streamed : own};
  }

  const Tables& tables_;
  const OwnRows rows_;
  const Step<kRows> step_;
  int streamed_[kRows / 4] = {};
};

template <typename T, Axis kOwn, int kRows>
using GatheredScores = StepScores<T, kOwn, kRows, GatheredPairs<kOwn, kRows>>;

}  // namespace jsa::cuda::gathered

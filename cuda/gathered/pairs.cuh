// Applies the score program and the softmax to a fragment of gathered blocks.
#pragma once

#include "cuda/device/scores.cuh"
#include "cuda/gathered/walk.cuh"

namespace jsa::cuda::gathered {

// A thread's two rows of a fragment. By query, each may be of another head.
template <typename Real = float>
struct OwnRows {
  int tokens[2];       // -1 for padding
  int places[2] = {};  // the rows' offsets within a block of the value layout
  HeadScores<Real> heads[2];

  OwnRows() = default;
  template <typename Params, typename Rows>
  JSA_DEVICE OwnRows(const Params& p, const Tables& tables, const Rows& owned, int first_row,
                     Axis own = Axis::kQuery) {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = Program::kIsCompiled ? first_row + fragment_row(half) : 0;
      tokens[half] = owned.token(row);
      if constexpr (Program::kReadsPlace)
        places[half] = owned.place(row, own == Axis::kQuery ? p.by_query.other_shift : 0);
      const int head = lesser(owned.head(row), p.query.heads - 1);
      heads[half] = HeadScores<Real>::of(p, tables, owned.batch, head);
    }
  }

  // By key, the head is the step's.
  JSA_DEVICE OwnRows with_head(const HeadScores<Real>& head) const {
    OwnRows rows = *this;
    rows.heads[0] = rows.heads[1] = head;
    return rows;
  }
};

// Tells StepScores the query and key of each entry. Padding gets token 0, which is safe to look up.
template <typename Real, Pass kPass, int kRows>
class GatheredPairs {
  static constexpr Axis kOwn = axis_of(kPass);
  static constexpr bool kReadsStreamed =
      kOwn == Axis::kQuery ? Program::kReadsKey : Program::kReadsQuery;

 public:
  static constexpr bool kInOrder = false, kCarriesSums = false,
                        kMakesKeys = kPass == Pass::kByKey || kPass == Pass::kScatter;

  JSA_DEVICE GatheredPairs(const Tables& tables, const OwnRows<Real>& rows, const Step<kRows>& step)
      : tables_(tables), rows_(rows), step_(step) {
    JSA_UNROLL
    for (int n = 0; n < kRows / 4; ++n)
      streamed_[n] = in_column(fragment_column(n / 2 * 4 + n % 2), n / 8);
  }

  JSA_DEVICE Real scale() const { return rows_.heads[0].scale; }

  JSA_DEVICE Pair at(int entry) const {
    return pair(half_of(entry), streamed_[entry / 4 * 2 + entry % 2]);
  }

  // Every lane must call these two, as they shuffle. The lanes' columns must be in one group of 32.
  JSA_DEVICE Pair in_own_row(int half, int column) const {
    return pair(half, in_column(column, column >= 32));
  }
  JSA_DEVICE Pair in_first_row(int column) const { return in_own_row(0, column); }

 private:
  struct Streamed {
    int token, place;
  };

  JSA_DEVICE Streamed in_column(int column, bool is_later) const {
    const auto from_its_lane = [&](const int (&held)[kRows / 32]) {
      return __shfl_sync(kAllLanes, is_later ? +held[kRows / 32 - 1] : +held[0], column);
    };
    return {kReadsStreamed ? greater(from_its_lane(step_.tokens), 0) : 0,
            Program::kReadsPlace ? from_its_lane(step_.places) : 0};
  }

  JSA_DEVICE Pair pair(int half, Streamed streamed) const {
    const int own = greater(rows_.tokens[half], 0);
    return {tables_, rows_.heads[half].matrices, kOwn == Axis::kQuery ? own : streamed.token,
            kOwn == Axis::kQuery ? streamed.token : own, streamed.place + rows_.places[half]};
  }

  const Tables& tables_;
  const OwnRows<Real> rows_;
  const Step<kRows> step_;
  Streamed streamed_[kRows / 4];
};

template <typename T, Pass kPass, int kRows>
using GatheredScores = StepScores<T, axis_of(kPass), kRows, GatheredPairs<RealOf<T>, kPass, kRows>>;

template <typename T, typename Rows>
JSA_DEVICE OnlineSoftmax<T> softmax_of(const Problem& p, const Rows& owned, int first_row) {
  const auto sink = [&](int half) {
    const int head = owned.head(first_row + fragment_row(half));
    if (!owned.takes_sinks()) return RealOf<T>(-INFINITY);
    return sink_of<RealOf<T>>(p, owned.batch, lesser(head, p.query.heads - 1));
  };
  return OnlineSoftmax<T>(sink(0), sink(1));
}

template <typename T, typename Rows>
JSA_DEVICE void store_statistics(const Problem& p, const RowTotals<T>& totals, const Rows& owned,
                                 int first_row) {
  const int row = first_row + fragment_row(lane() % 2);
  const auto& results = owned.results();
  totals.store_statistics(owned.state(p), results.batch, results.token(row), results.head(row));
}

// From a step's products to its packed weights. Returns whether the output must be rescaled by
// `correction`.
template <typename T, int kRows>
JSA_DEVICE bool weigh(const GatheredScores<T, Pass::kForward, kRows>& program,
                      OnlineSoftmax<T>& softmax, float (&scores)[kRows / 2],
                      KeptEntries<kRows>& kept, bool is_partial, bool is_first,
                      uint32_t (&weights)[kRows / 4], float (&correction)[2]) {
  const float unit = program.to_logits(scores);
  if (__builtin_expect(is_partial, false)) {
    program.narrow(kept);
    kept.drop_others(scores);
  }
  const auto emit = [&](int i, float a, float b) { weights[i / 2] = pack_pair<T>(a, b); };
  const bool rescales = softmax.absorb(scores, unit, is_first, correction, emit);
  program.drop_out(weights);
  return rescales;
}

// Calls StepScores::pull_back. It drops rows of padding where results are summed over the rows.
template <typename Scores, int kRows, typename... Rest>
JSA_DEVICE void pull_back(const Problem& p, const Scores& program, const OwnRows<>& rows,
                          float (&products)[kRows / 2], float (&gradient)[kRows / 2],
                          KeptEntries<kRows>& kept, bool is_partial, Rest... rest) {
  constexpr bool kDropsPadding = Program::kSums || (Program::kIsCompiled && Scores::kScatters);
  if (is_partial) program.narrow(kept);
  if (kDropsPadding) kept.narrow([&](int i) { return rows.tokens[half_of(i)] >= 0; });
  program.pull_back(p, products, gradient, kept, is_partial || kDropsPadding, rest...);
}

}  // namespace jsa::cuda::gathered

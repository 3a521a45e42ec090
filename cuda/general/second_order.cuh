// Forward mode of the backward pass on tiles, in every dtype: by query in seven products, and by
// key in eight. cuda/device/second_order.cuh has the mathematics.
#pragma once

#include "cuda/device/second_order.cuh"
#include "cuda/general/engine.cuh"

namespace jsa::cuda::general {

template <Axis kOwn_>
struct SecondOrderPass {
  using Params = SecondOrderParams;
  static constexpr Axis kOwn = kOwn_;
  static constexpr bool kOwnsKeys = kOwn == Axis::kKey;
  static constexpr int kOwned = 3 + kOwnsKeys, kScored = 4 - kOwnsKeys;
  static constexpr int kResults = 1 + kOwnsKeys, kFragments = 4;
  static constexpr int kSummed = Program::kOnlyMeasures ? 0 : 2 + kOwnsKeys;

  JSA_DEVICE static const Tensor& owned(const Params& p, int i) { return of(p, kOwnsKeys, i); }
  JSA_DEVICE static const Tensor& streamed(const Params& p, int i) {
    return of(p, !kOwnsKeys, i % kScored);
  }

  JSA_DEVICE static const Tensor& of(const Params& p, bool is_by_key, int i) {
    if (is_by_key) return i == 0 ? p.key : i == 1 ? p.along.key : i == 2 ? p.value : p.along.value;
    return i == 0 ? p.query : i == 1 ? p.along.query : p.d_out;
  }
};

// The QueryTotals of a fragment's entries. Streamed queries are shared out among the lanes.
template <typename Real, Axis kOwn, int kColumns>
class FragmentTotals {
  static constexpr bool kOwnsKeys = kOwn == Axis::kKey;

 public:
  JSA_DEVICE void load(const SecondOrderParams& p, Origin at) {
    const Real* const start = p.totals.row<Real>(at.batch, 0, at.head);
    JSA_UNROLL
    for (int i = 0; i < (kOwnsKeys ? kColumns / 32 : 2); ++i) {
      const int place = kOwnsKeys ? at.streamed + 32 * i + lane() : at.own + fragment_row(i);
      own_[i].load(start, p.totals, p.totals.address(at.batch, place));
    }
  }

  // For the two entries of a column, of which `entry` is the upper.
  JSA_DEVICE void get(QueryTotals<Real> (&rows)[2], int entry) const {
    JSA_UNROLL
    for (int n = 0; kOwnsKeys && n < SecondOrder::kColumns; ++n) {
      rows[0].number[n] = rows[1].number[n] =
          __shfl_sync(kAllLanes, own_[entry / 16].number[n], fragment_column(entry));
    }
    if (!kOwnsKeys) rows[0] = own_[0], rows[1] = own_[1];
  }

 private:
  QueryTotals<Real> own_[2];
};

template <typename E, Axis kOwn>
__global__ void __launch_bounds__(E::kThreads, 1)
    second_order_kernel(const __grid_constant__ SecondOrderParams p,
                        const __grid_constant__ Schedule schedule,
                        const __grid_constant__ Tables tables) {
  using Real = typename E::Real;
  constexpr bool kOwnsKeys = kOwn == Axis::kKey;
  constexpr bool kMakesSums = kOwnsKeys || Program::kOnlyMeasures;
  constexpr int kFirstSummed = SecondOrderPass<kOwn>::kScored;
  E engine(p, schedule, blockIdx.y);
  FragmentTotals<Real, kOwn, E::kStepRows> totals;
  if (!kOwnsKeys) totals.load(p, engine.origin());
  typename E::Result gradient = {}, d_value = {};
  while (engine.next_step()) {
    auto pairs = engine.pairs(tables);
    typename E::Fragment products, tangents, d_weights, d_tangents;
    // The query's tangent goes first, as in the tangent kernels, so that both round alike.
    const auto multiply = [&] {
      engine.template a_bt<0, 0>(products);
      engine.template a_bt<!kOwnsKeys, kOwnsKeys>(tangents);
      engine.template a_bt<kOwnsKeys, !kOwnsKeys, /*kAdds=*/true>(tangents);
    };
    if (!engine.begin(pairs, multiply)) continue;
    engine.wait(products, tangents);
    engine.template a_bt<2, 2>(d_weights);
    engine.template a_bt<2 + kOwnsKeys, 3 - kOwnsKeys>(d_tangents);
    if (kOwnsKeys) totals.load(p, pairs.at);
    engine.wait(d_weights, d_tangents);

    const auto& program = pairs.program;
    program.drop_out(d_weights);
    program.drop_out(d_tangents);
    auto sums = program.sums(/*adds=*/engine.has_first_columns());
    JSA_UNROLL
    for (int n = 0; n < E::kStepRows / 4; ++n) {
      const int upper = n / 2 * 4 + n % 2;
      QueryTotals<Real> rows[2];
      totals.get(rows, upper);
      JSA_UNROLL
      for (int i = upper; i <= upper + 2; i += 2) {
        const PairTangents<Real> pair(program.pair(i), pairs.kept.has(i), program.scale(),
                                      boost_of<Real>(p), rows[half_of(i)], products[i], tangents[i],
                                      d_weights[i], d_tangents[i]);
        if (kMakesSums) sums.take(i, products[i], pair.terms);
        products[i] = pair.weight_tangent;
        d_weights[i] = pair.d_score, d_tangents[i] = pair.d_score_tangent;
      }
    }
    if (kMakesSums) sums.finish(nullptr);
    if (Program::kOnlyMeasures) continue;
    engine.template add_a_b<kFirstSummed>(gradient, d_tangents);
    engine.template add_a_b<kFirstSummed + 1>(gradient, d_weights);
    if (!kOwnsKeys) continue;
    program.drop_out(products);
    engine.template add_a_b<kFirstSummed + 2>(d_value, products);
  }

  if (Program::kOnlyMeasures) return;
  const Real scale = scale_of<Real>(p, engine.origin().batch), boost = boost_of<Real>(p);
  engine.store(gradient, {scale, scale}, kOwnsKeys ? p.d_key : p.d_query);
  if (kOwnsKeys) engine.store(d_value, {boost, boost}, p.d_value);
}

}  // namespace jsa::cuda::general

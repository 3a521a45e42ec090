// The backward pass for float32, float64 and heads above 256: by query and by key, with no atomics.
#pragma once

#include "cuda/general/engine.cuh"

namespace jsa::cuda::general {

template <Axis kOwn_>
struct Backward {
  using Params = BackwardParams;
  static constexpr Axis kOwn = kOwn_;
  static constexpr bool kOwnsKeys = kOwn == Axis::kKey;
  static constexpr int kOwned = 2, kResults = 1 + kOwnsKeys, kFragments = 2;
  static constexpr int kScored = 2 - Program::kIgnoresValues;
  static constexpr int kSummed = Program::kOnlyMeasures ? 0 : kResults;

  JSA_DEVICE static const Tensor& owned(const Params& p, int i) { return of(p, kOwnsKeys, i); }
  JSA_DEVICE static const Tensor& streamed(const Params& p, int i) {
    return of(p, !kOwnsKeys, i % 2);
  }

  // A factor of S = Q K^T, or of dP = dO V^T.
  JSA_DEVICE static const Tensor& of(const Params& p, bool is_by_key, bool is_of_d_weights) {
    if (is_by_key) return is_of_d_weights ? p.value : p.key;
    return is_of_d_weights ? p.d_out : p.query;
  }
};

template <typename E, Axis kOwn>
__global__ void __launch_bounds__(E::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams p,
                    const __grid_constant__ Schedule schedule, const Workspace workspace,
                    const __grid_constant__ Tables tables) {
  using Real = typename E::Real;
  constexpr bool kOwnsKeys = kOwn == Axis::kKey;
  E engine(p, schedule, blockIdx.y);
  typename E::Result gradient = {}, d_value = {};
  while (engine.next_step()) {
    auto pairs = engine.pairs(tables);
    typename E::Fragment weights, d_scores;
    const auto multiply = [&] {
      engine.template a_bt<0, 0>(weights);
      if (!Program::kIgnoresValues) engine.template a_bt<1, 1>(d_scores);
    };
    if (!engine.begin(pairs, multiply)) continue;
    // The queries' numbers reach L1 while the products run.
    const Origin at = pairs.at;
    const int64_t row = workspace_row(p, at.batch, at.head, kOwnsKeys ? at.streamed : at.own);
    const Real* const shift = static_cast<Real*>(workspace.shift) + row;
    const Real* const delta = static_cast<Real*>(workspace.delta) + row;
    if (kOwnsKeys)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(delta + lane() * (E::kStepRows / 32)));
    const auto* const large = large_rows<kOwn, E::kStepRows / 2>(shift, workspace, row);
    engine.wait(weights, d_scores);
    pairs.program.pull_back(p, weights, d_scores, pairs.kept, pairs.mask.partial(), shift, delta,
                            large, /*adds=*/engine.has_first_columns());
    if (Program::kOnlyMeasures) continue;
    engine.template add_a_b<2>(gradient, d_scores);
    if (kOwnsKeys) engine.template add_a_b<3>(d_value, weights);
  }

  if (Program::kOnlyMeasures) return;
  const Real scale = scale_of<Real>(p, engine.origin().batch), boost = boost_of<Real>(p);
  engine.store(gradient, {scale, scale}, kOwnsKeys ? p.d_key : p.d_query);
  if (kOwnsKeys) engine.store(d_value, {boost, boost}, p.d_value);
}

}  // namespace jsa::cuda::general

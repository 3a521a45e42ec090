// The backward pass for float32, float64 and heads above 256.
#pragma once

#include "cuda/device/backward_side.cuh"
#include "cuda/device/scores.cuh"
#include "cuda/general/products.cuh"

namespace jsa::cuda::general {

template <typename P, Axis kOwn>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ BackwardParams p,
                    const __grid_constant__ Schedule schedule, const Workspace workspace,
                    const __grid_constant__ Tables tables) {
  using Real = typename P::Real;
  using Side = BackwardSide<kOwn>;
  __shared__ P products;
  const WorkItem item = schedule.item(p, Side::lists(p), blockIdx.x);
  const int own_start = item.own_start + 16 * warp(), first_column = blockIdx.y * P::kResultColumns;
  const Real scale = scale_of<Real>(p, item.batch), boost = boost_of<Real>(p);
  const Factors owned = Side::owned(p, item.first_head);
  const auto own_rows = [&](const Tensor& t) { return Rows{t, item.batch, own_start, owned.head}; };

  typename P::Result gradient = {}, d_value = {};
  StepWalk<kOwn, P::kChunk> walk(p, Side::lists(p), item);
  for (Step step; walk.next(step);) {
    const Origin at{item.batch, step.head, own_start, step.start};
    KeptEntries<P::kChunk> kept;
    if (step.mask.partial()) kept.template load<kOwn>(p.masking, step.mask, at);
    const StepScores<typename P::T, kOwn, P::kChunk> program(
        {p, tables, HeadScores<Real>::of(p, tables, at.batch, at.head), at});
    if (step.mask.by_pair) program.narrow(kept);
    const bool active = kept.any_in_warp();
    if (!__syncthreads_or(active)) continue;

    const Factors streamed = Side::streamed(p, step.head);
    const Rows of_scores{streamed.of_scores, item.batch, step.start, streamed.head};
    const Rows of_d_weights{streamed.of_d_weights, item.batch, step.start, streamed.head};
    const int64_t row = Side::first_row(p, item.batch, own_start, step);
    typename P::Fragment weights, d_scores;
    products.a_bt(weights, own_rows(owned.of_scores), of_scores, active);
    products.a_bt(d_scores, own_rows(owned.of_d_weights), of_d_weights, active);
    program.pull_back(p, weights, d_scores, kept, step.mask.partial(), workspace, row,
                      /*adds=*/first_column == 0);
    if (Program::kOnlyMeasures) continue;
    if (Side::kOwnsKeys) products.add_a_b(d_value, weights, of_d_weights, first_column, active);
    products.add_a_b(gradient, d_scores, of_scores, first_column, active);
  }

  if (Program::kOnlyMeasures) return;
  const int head = item.first_head / item.num_heads;
  P::store(gradient, {scale, scale}, {Side::gradient(p), item.batch, own_start, head},
           first_column);
  if (Side::kOwnsKeys)
    P::store(d_value, {boost, boost}, {p.d_value, item.batch, own_start, head}, first_column);
}

}  // namespace jsa::cuda::general

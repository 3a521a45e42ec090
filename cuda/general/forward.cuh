// The forward pass for float32, float64 and heads above 256.
#pragma once

#include "cuda/device/scores.cuh"
#include "cuda/device/work.cuh"
#include "cuda/general/products.cuh"

namespace jsa::cuda::general {

template <typename P>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ AttentionParams p,
                   const __grid_constant__ Schedule schedule, int first_block,
                   const __grid_constant__ Tables tables) {
  using Real = typename P::Real;
  __shared__ P products;
  const WorkItem item = schedule.item(p, p.by_query, blockIdx.x);
  const int head = item.first_head, key_head = p.key_head(head);
  const int own_start = item.own_start + 16 * warp(),
            first_column = (first_block + blockIdx.y) * P::kResultColumns;
  const auto head_scores = HeadScores<Real>::of(p, tables, item.batch, head);

  OnlineSoftmax<typename P::T> softmax(sink_of<Real>(p, item.batch, head));
  typename P::Result out = {};
  StepWalk<Axis::kQuery, P::kChunk> walk(p, p.by_query, item);
  for (Step step; walk.next(step);) {
    const Origin at{item.batch, head, own_start, step.start};
    KeptEntries<P::kChunk> kept;
    if (step.mask.partial()) kept.template load<Axis::kQuery>(p.masking, step.mask, at);
    const StepScores<typename P::T, Axis::kQuery, P::kChunk> program({p, tables, head_scores, at});
    if (step.mask.by_pair) program.narrow(kept);
    const bool active = kept.any_in_warp();
    if (!__syncthreads_or(active)) continue;

    typename P::Fragment scores, weights;
    products.a_bt(scores, {p.query, item.batch, own_start, head},
                  {p.key, item.batch, step.start, key_head}, active);
    const Real unit = program.to_logits(scores);
    if (step.mask.partial()) kept.drop_others(scores);
    Real correction[2];
    const auto emit = [&](int i, Real a, Real b) { weights[i] = a, weights[i + 1] = b; };
    if (softmax.absorb(scores, unit, /*is_first=*/false, correction, emit)) {
      JSA_UNROLL
      for (int chunk = 0; chunk < P::kResultChunks; ++chunk) scale_rows(out[chunk], correction);
    }
    program.drop_out(weights);
    products.add_a_b(
        out, weights,
        {p.value, item.batch, step.start, key_head, key_mask_bits(p.masking, item.batch)},
        first_column, active);
  }

  auto totals = softmax.totals(boost_of<Real>(p));
  totals.finish(p, {p.out, item.batch, own_start}, item.batch, head, /*stores=*/first_column == 0);
  P::store(out, totals.inverse, {p.out, item.batch, own_start, head}, first_column,
           totals.earlier_factor);
}

}  // namespace jsa::cuda::general

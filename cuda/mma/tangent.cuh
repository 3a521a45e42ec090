// Forward mode on mma.sync. Keys and then values pass through one buffer, each with its tangent:
// at head size 256 there is room for no more.
#pragma once

#include "cuda/device/tangent.cuh"
#include "cuda/mma/tile.cuh"

namespace jsa::cuda::mma::tangent_pass {

constexpr int kOwnQueries = 16 * kWarps, kStepKeys = 32;

template <typename T_, int kHeadSize_>
struct Config {
  using T = T_;
  static constexpr int kHeadSize = kHeadSize_;

  struct Storage {
    SharedTile<kOwnQueries, kHeadSize> query, d_query;
    SharedTile<kStepKeys, kHeadSize> streamed, d_streamed;
  };
};

template <typename C>
__global__ void __launch_bounds__(kThreads)
    tangent_kernel(const __grid_constant__ TangentParams p,
                   const __grid_constant__ Schedule schedule,
                   const __grid_constant__ Tables tables) {
  using T = typename C::T;
  auto& shared = shared_storage<typename C::Storage>();
  const WorkItem item = schedule.item(p, p.by_query, blockIdx.x);
  const int head = item.first_head, own_row = 16 * warp();
  const auto head_scores = HeadScores<float>::of(p, tables, item.batch, head);
  start_load(shared.query, p.query, item.batch, item.own_start, head);
  start_load(shared.d_query, p.along.query, item.batch, item.own_start, head);

  Origin at{item.batch, head, item.own_start + own_row, 0};
  const auto load = [&](const Tensor& tensor, const Tensor& tangent) {
    __syncthreads();
    start_load(shared.streamed, tensor, item.batch, at.streamed, p.key_head(head));
    start_load(shared.d_streamed, tangent, item.batch, at.streamed, p.key_head(head));
  };
  TangentSums<T, C::kHeadSize> sums;
  sums.begin(p, at);
  StepWalk<Axis::kQuery, kStepKeys> walk(p, p.by_query, item);
  for (Step step; walk.next(step);) {
    at.streamed = step.start;
    load(p.key, p.along.key);
    KeptEntries<kStepKeys> kept;
    if (step.mask.partial()) kept.load<Axis::kQuery>(p.masking, step.mask, at);
    const StepScores<T, Axis::kQuery, kStepKeys> program({p, tables, head_scores, at});
    if (step.mask.by_pair) program.narrow(kept);
    wait_for_loads();
    float scores[1][kStepKeys / 2], d_scores[1][kStepKeys / 2];
    a_bt<T>(scores, shared.query, own_row, shared.streamed);
    a_bt<T>(d_scores, shared.d_query, own_row, shared.streamed);
    a_bt<T, /*kAdds=*/true>(d_scores, shared.query, own_row, shared.d_streamed);

    load(p.value, p.along.value);
    uint32_t weights[1][kStepKeys / 4], d_weights[1][kStepKeys / 4];
    sums.weigh(p, at, program, kept, step.mask.partial(), scores[0], d_scores[0], weights[0],
               d_weights[0]);
    wait_for_loads();
    add_a_b<T>(sums.d_out, d_weights, shared.streamed);
    add_a_b<T>(sums.d_out, weights, shared.d_streamed);
  }
  wait_for_loads();
  sums.store(p, at, staging(shared));
}

}  // namespace jsa::cuda::mma::tangent_pass

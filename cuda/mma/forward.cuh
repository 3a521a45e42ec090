// The forward pass on mma.sync, for compute capability 8.0 and for chips newer than Hopper.
#pragma once

#include "cuda/device/scores.cuh"
#include "cuda/mma/tile.cuh"

namespace jsa::cuda::mma::forward_pass {

template <typename T_, int kHeadSize_, bool kIsShort>
struct AnyConfig {
  using T = T_;
  static constexpr int kHeadSize = kHeadSize_;
  // Two fragments a warp halve the shared-memory reads of keys and values, where registers allow.
  static constexpr int kFragments = kHeadSize <= 128 && !kIsShort ? 2 : 1;
  static constexpr int kOwnQueries = 16 * kFragments * kWarps;
  static constexpr int kStepKeys = kHeadSize <= 64 ? 64 : 32;
  static constexpr int kStages = kIsShort ? 1 : 2;
  static constexpr int kBlocks = !kIsShort ? 0 : kHeadSize == 32 ? 6 : 4;  // 0 leaves it to ptxas

  struct Storage {
    SharedTile<kOwnQueries, kHeadSize> query;
    SharedTile<kStepKeys, kHeadSize> key[kStages], value[kStages];
  };
};

template <typename T, int kHeadSize>
using Config = AnyConfig<T, kHeadSize, false>;

// For at most 64 queries and keys. Its blocks are small, so that many wait for memory together.
template <typename T, int kHeadSize>
using ShortConfig = AnyConfig<T, kHeadSize, true>;

template <typename C>
__global__ void __launch_bounds__(kThreads, C::kBlocks)
    forward_kernel(const __grid_constant__ AttentionParams p,
                   const __grid_constant__ Schedule schedule,
                   const __grid_constant__ Tables tables) {
  using T = typename C::T;
  auto& shared = shared_storage<typename C::Storage>();
  const WorkItem item = schedule.item(p, p.by_query, blockIdx.x);
  const int head = item.first_head, key_head = p.key_head(head);
  const int own_row = 16 * C::kFragments * warp();
  const auto head_scores = HeadScores<float>::of(p, tables, item.batch, head);
  start_load(shared.query, p.query, item.batch, item.own_start, head);

  OnlineSoftmax<T> softmax[C::kFragments];
  for (auto& each : softmax) each = OnlineSoftmax<T>(sink_of<float>(p, item.batch, head));
  float out[C::kFragments][C::kHeadSize / 2] = {};
  const auto load = [&](const Step& step, int stage) {
    start_load(shared.key[stage], p.key, item.batch, step.start, key_head);
    start_load(shared.value[stage], p.value, item.batch, step.start, key_head,
               step.mask.by_pair ? key_mask_bits(p.masking, item.batch) : nullptr);
  };
  const auto compute = [&](const Step& step, int stage) {
    const auto origin = [&](int f) {
      return Origin{item.batch, head, item.own_start + own_row + 16 * f, step.start};
    };
    const auto program_of = [&](int f) {
      return StepScores<T, Axis::kQuery, C::kStepKeys>({p, tables, head_scores, origin(f)});
    };
    KeptEntries<C::kStepKeys> kept[C::kFragments];
    if (step.mask.partial()) {
      bool any_kept = false;
      JSA_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        kept[f].template load<Axis::kQuery>(p.masking, step.mask, origin(f));
        if (Program::kKeeps && step.mask.by_pair) program_of(f).narrow(kept[f]);
        any_kept |= kept[f].any_in_warp();
      }
      if (!any_kept) return;
    }
    float scores[C::kFragments][C::kStepKeys / 2];
    uint32_t weights[C::kFragments][C::kStepKeys / 4];
    a_bt<T>(scores, shared.query, own_row, shared.key[stage]);
    JSA_UNROLL
    for (int f = 0; f < C::kFragments; ++f) {
      const auto program = program_of(f);
      const float unit = program.to_logits(scores[f]);
      if (step.mask.partial()) kept[f].drop_others(scores[f]);
      float correction[2];
      const auto emit = [&](int i, float a, float b) { weights[f][i / 2] = pack_pair<T>(a, b); };
      if (softmax[f].absorb(scores[f], unit, /*is_first=*/false, correction, emit)) {
        scale_rows(out[f], correction);
      }
      program.drop_out(weights[f]);
    }
    add_a_b<T>(out, weights, shared.value[stage]);
  };
  stream_steps<C::kStages>(StepWalk<Axis::kQuery, C::kStepKeys>(p, p.by_query, item), load,
                           compute);

  JSA_UNROLL
  for (int f = 0; f < C::kFragments; ++f) {
    const RowTokens<> tokens(p.out, item.batch, item.own_start + own_row + 16 * f);
    RowTotals<T> totals = softmax[f].totals(boost_of<float>(p));
    totals.finish(p, tokens, item.batch, head);
    FragmentTarget<T, C::kHeadSize / 2>(p.out, tokens, item.batch, head)
        .merge(out[f], totals.inverse, staging(shared), totals.earlier_factor);
  }
}

}  // namespace jsa::cuda::mma::forward_pass

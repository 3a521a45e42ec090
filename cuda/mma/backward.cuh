// The backward pass on mma.sync, for compute capability 8.0 and for chips newer than Hopper.
#pragma once

#include "cuda/device/scores.cuh"
#include "cuda/mma/backward_side.cuh"
#include "cuda/mma/tile.cuh"

namespace jsa::cuda::mma::backward_pass {

constexpr int kOwnRows = 16 * kWarps;

template <typename T_, int kHeadSize_>
struct Config {
  using T = T_;
  static constexpr int kHeadSize = kHeadSize_;
  static constexpr int kStepRows = kHeadSize <= 64 ? 64 : 32;
  static constexpr int kStages = kHeadSize <= 128 ? 2 : 1;

  // Two gradients of 256 columns do not fit in registers: each half gets its own block.
  template <Axis kOwn>
  static constexpr int kColumns = kOwn == Axis::kKey ? lesser(kHeadSize, 128) : kHeadSize;

  template <int kRows>
  struct Tiles {
    SharedTile<kRows, kHeadSize> of_scores, of_d_weights;

    JSA_DEVICE void start_load(const Factors& factors, int batch, int first_token) {
      mma::start_load(of_scores, factors.of_scores, batch, first_token, factors.head);
      mma::start_load(of_d_weights, factors.of_d_weights, batch, first_token, factors.head);
    }
  };

  struct Storage {
    Tiles<kOwnRows> owned;
    Tiles<kStepRows> streamed[kStages];
  };
};

template <typename C, Axis kOwn>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ BackwardParams p,
                    const __grid_constant__ Schedule schedule, const Workspace workspace,
                    const __grid_constant__ Tables tables) {
  using T = typename C::T;
  using Side = BackwardSide<kOwn>;
  constexpr int kColumns = C::template kColumns<kOwn>;
  auto& shared = shared_storage<typename C::Storage>();
  const WorkItem item = schedule.item(p, Side::lists(p), blockIdx.x);
  const int own_row = 16 * warp(), own_start = item.own_start + own_row;
  const int first_column = kColumns < C::kHeadSize ? kColumns * blockIdx.y : 0;
  shared.owned.start_load(Side::owned(p, item.first_head), item.batch, item.own_start);

  float gradient[1][kColumns / 2] = {}, d_value[1][kColumns / 2] = {};
  const auto load = [&](const Step& step, int stage) {
    shared.streamed[stage].start_load(Side::streamed(p, step.head), item.batch, step.start);
  };
  const auto compute = [&](const Step& step, int stage) {
    const Origin at{item.batch, step.head, own_start, step.start};
    const StepScores<T, kOwn, C::kStepRows> program(
        {p, tables, HeadScores<float>::of(p, tables, at.batch, at.head), at});
    KeptEntries<C::kStepRows> kept;
    if (step.mask.partial()) {
      kept.template load<kOwn>(p.masking, step.mask, at);
      if (step.mask.by_pair) program.narrow(kept);
      if (!kept.any_in_warp()) return;
    }
    const auto& streamed = shared.streamed[stage];
    const int64_t row = Side::first_row(p, item.batch, own_start, step);
    float weights[1][C::kStepRows / 2], d_scores[1][C::kStepRows / 2];
    a_bt<T>(weights, shared.owned.of_scores, own_row, streamed.of_scores);
    a_bt<T>(d_scores, shared.owned.of_d_weights, own_row, streamed.of_d_weights);
    program.pull_back(p, weights[0], d_scores[0], kept, step.mask.partial(), workspace, row,
                      /*adds=*/first_column == 0);
    if (Program::kOnlyMeasures) return;
    uint32_t packed[1][C::kStepRows / 4];
    if (Side::kOwnsKeys) {
      pack<T>(packed[0], weights[0]);
      add_a_b<T>(d_value, packed, streamed.of_d_weights, first_column);
    }
    pack<T>(packed[0], d_scores[0]);
    add_a_b<T>(gradient, packed, streamed.of_scores, first_column);
  };
  stream_steps<C::kStages>(StepWalk<kOwn, C::kStepRows>(p, Side::lists(p), item), load, compute);

  if (Program::kOnlyMeasures) return;
  const float scale = scale_of<float>(p, item.batch), boost = boost_of<float>(p);
  const int head = item.first_head / item.num_heads;
  if constexpr (Side::kOwnsKeys) {
    const RowTokens<> tokens(p.d_key, item.batch, own_start);
    store_by_key<T>(gradient[0], scale, staging(shared), p.d_key, tokens, item.batch, head,
                    first_column);
    store_by_key<T>(d_value[0], boost, staging(shared), p.d_value, tokens, item.batch, head,
                    first_column);
  } else {
    store_fragment<T>(gradient[0], {scale, scale}, staging(shared), p.d_query, item.batch,
                      own_start, head);
  }
}

}  // namespace jsa::cuda::mma::backward_pass

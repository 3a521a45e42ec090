// The backward pass on mma.sync, for compute capability 8.0 and for chips newer than Hopper.
#include "cuda/device/backward_side.cuh"
#include "cuda/device/dispatch.cuh"
#include "cuda/device/options.cuh"
#include "cuda/mma/tile.cuh"

namespace jsa::cuda::mma {
namespace {

constexpr int kOwnRows = 16 * kWarps;

template <typename T_, int kHeadSize_, Variant kVariant_>
struct Config {
  using T = T_;
  static constexpr int kHeadSize = kHeadSize_;
  static constexpr Variant kVariant = kVariant_;
  static constexpr int kStepRows = kHeadSize <= 64 && kVariant == Variant::kPlain ? 64 : 32;
  static constexpr int kStages = kHeadSize <= 128 ? 2 : 1;

  // Two gradients of 256 columns do not fit in registers: each half gets its own block.
  template <Axis kOwn>
  static constexpr int kColumns = kOwn == Axis::kKey ? lesser(kHeadSize, 128) : kHeadSize;

  template <int kRows>
  struct Tiles {
    SharedTile<kRows, kHeadSize> of_scores, of_d_weights;

    JSA_DEVICE void start_load(const Factors& factors, int batch, int first_token) {
      of_scores.start_load(factors.of_scores, batch, first_token, factors.head);
      of_d_weights.start_load(factors.of_d_weights, batch, first_token, factors.head);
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
                    const __grid_constant__ Schedule schedule, const Workspace workspace) {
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
    KeptEntries<C::kStepRows> kept;
    if (step.mask.partial()) {
      kept.template load<kOwn>(p.masking, step.mask, at);
      if (!kept.any_in_warp()) return;
    }
    const StepOptions<T, C::kVariant, kOwn, C::kStepRows> options(
        p, HeadFactors<T>::of(p, at.batch, at.head), at);
    const auto& streamed = shared.streamed[stage];
    const int64_t row = Side::first_row(p, item.batch, own_start, step);
    float weights[1][C::kStepRows / 2], d_scores[1][C::kStepRows / 2];
    a_bt<T>(weights, shared.owned.of_scores, own_row, streamed.of_scores);
    a_bt<T>(d_scores, shared.owned.of_d_weights, own_row, streamed.of_d_weights);
    options.cap(weights[0]);
    options.pull_back(p, weights[0], d_scores[0], kept, step.mask.partial(), workspace, row);
    if (C::kVariant == Variant::kEverything && p.only_measures) return;
    uint32_t packed[1][C::kStepRows / 4];
    if (Side::kOwnsKeys) {
      pack<T>(packed[0], weights[0]);
      add_a_b<T>(d_value, packed, streamed.of_d_weights, first_column);
    }
    pack<T>(packed[0], d_scores[0]);
    add_a_b<T>(gradient, packed, streamed.of_scores, first_column);
  };
  stream_steps<C::kStages>(StepWalk<kOwn, C::kStepRows>(p, Side::lists(p), item), load, compute);

  const float scale = scale_of<float>(p, item.batch), boost = p.scores.boost;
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

template <typename C, Axis kOwn>
cudaError_t launch_side(const BackwardParams& p, const Launch& launch) {
  const Schedule schedule = BackwardSide<kOwn>::schedule(p, launch, kOwnRows);
  const dim3 blocks(schedule.num_items, C::kHeadSize / C::template kColumns<kOwn>);
  return start_kernel(kListed<backward_kernel<C, kOwn>>, blocks, kThreads,
                      sizeof(typename C::Storage), launch, p, schedule, launch.workspace);
}

}  // namespace

cudaError_t backward(const BackwardParams& p, const Launch& launch) {
  JSA_RETURN_IF_ERROR(prepare_backward(p, launch, /*sum_columns=*/0));
  return with_variant<Config, Variant::kEverything>(p, launch, [&](auto config) {
    using C = decltype(config);
    JSA_RETURN_IF_ERROR((launch_side<C, Axis::kQuery>(p, launch)));
    return p.only_measures ? cudaSuccess : launch_side<C, Axis::kKey>(p, launch);
  });
}

}  // namespace jsa::cuda::mma

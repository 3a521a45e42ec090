// dQ on its own, for reproducible results: a block owns a tile of queries and streams keys, so
// every sum has a fixed order. There is no ping-pong: the two warpgroups drift apart by themselves,
// and one's exponentials then overlap the other's products. It also serves the calls that make only
// the score program's sums (`only_measures`).
#pragma once

#include "cuda/device/scores.cuh"
#include "cuda/hopper/producer.cuh"
#include "cuda/hopper/shared_storage.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace jsa::cuda::hopper::query_pass {

constexpr int kConsumerRegisters = 232;

template <typename T_, int kHeadSize_>
struct Config {
  using T = T_;
  static constexpr int kHeadSize = kHeadSize_;
  static constexpr int kStepKeys = kHeadSize <= 128 ? 128 : 32;
  static constexpr int kStages = 2;
  using QueryTile = SharedTile<kTile, kHeadSize>;
  using KeyTile = SharedTile<kStepKeys, kHeadSize>;
  using ValueTile = KeyTile;
};

template <typename C>
struct Storage {
  typename C::QueryTile query, d_out;
  typename C::KeyTile key[C::kStages], value[C::kStages];
  char staging[kConsumerWarps][kStoreStagingBytes];
  Ring<1> query_ring;
  Ring<C::kStages> key_ring, value_ring;
  StepQueue steps;

  JSA_DEVICE void init() {
    query_ring.init(kConsumerWarps);
    key_ring.init(kConsumerWarps);
    value_ring.init(kConsumerWarps);
    steps.init(/*producers=*/3);
  }
};

template <typename C>
JSA_DEVICE void produce_queries(Operand<> query, Operand<> d_out, Storage<C>& shared) {
  Cursor<1> cursor;
  shared.steps.for_each([&](const PostedStep& step) {
    if (!(step.flags & kFirst)) return;
    const TileOrigin origin{step.batch, step.own_start, step.head};
    query.prefetch<typename C::QueryTile>(origin);
    d_out.prefetch<typename C::QueryTile>(origin);
    Barrier& loaded = shared.query_ring.acquire(cursor);
    query.load(shared.query, origin, loaded);
    d_out.load(shared.d_out, origin, loaded);
    shared.query_ring.commit(cursor);
  });
}

template <typename C>
JSA_DEVICE void consume(const BackwardParams& p, const Tables& tables, const Workspace& workspace,
                        Storage<C>& shared, int consumer_warp) {
  using T = typename C::T;
  StepQueue::State step_cursor;
  Cursor<1> query_cursor;
  Cursor<C::kStages> key_cursor, value_cursor;
  float d_query[C::kHeadSize / 2];
  clear(d_query);
  for (uint32_t flags; !((flags = shared.steps.wait(step_cursor)) & kEnd);
       shared.steps.pop(step_cursor)) {
    const PostedStep& step = shared.steps[step_cursor];
    const Origin at{step.batch, step.head, step.own_start + 16 * consumer_warp, step.start};
    KeptEntries<C::kStepKeys> kept;
    load_kept<Axis::kQuery>(kept, p, step, flags, at, step.mask.plan_bits);
    const StepScores<T, Axis::kQuery, C::kStepKeys> program(
        {p, tables, step.scores(p, tables), at});
    if (flags & kMasked) program.narrow(kept);
    // A staged table takes dP's registers, so that product starts only after the logits are made.
    StagedTable<Axis::kQuery, C::kStepKeys> staged;
    constexpr bool kStagesTable = decltype(staged)::kIsUsed && Program::kIsAdditive;
    if (kStagesTable) staged.start_loads(tables, step.scores(p, tables), at);
    const int64_t row = workspace_row(p, at.batch, at.head, at.own);
    const float* const shift = static_cast<float*>(workspace.shift) + row;
    const float* const delta = static_cast<float*>(workspace.delta) + row;
    const QueryValues<Axis::kQuery, float, C::kStepKeys / 2> shifts(shift), deltas(delta);

    float weights[C::kStepKeys / 2], d_scores[C::kStepKeys / 2];
    const int first_row = consumer_warp / 4 * 64;
    const auto start_d_weights = [&] {
      shared.value_ring.wait(value_cursor);
      if (!Program::kIgnoresValues)
        start_a_bt<T>(d_scores, shared.d_out, first_row, shared.value[value_cursor.stage()]);
    };
    if (flags & kFirst) shared.query_ring.wait(query_cursor);
    shared.key_ring.wait(key_cursor);
    start_a_bt<T>(weights, shared.query, first_row, shared.key[key_cursor.stage()]);
    if (!kStagesTable) start_d_weights();
    const auto* const large = large_rows<Axis::kQuery, C::kStepKeys / 2>(shift, workspace, row);
    if (kStagesTable) staged.rearrange(shared.staging[consumer_warp]);
    wait_for_products<kStagesTable || Program::kIgnoresValues ? 0 : 1>();
    fence_registers(weights);
    if (Program::kOnlyMeasures) shared.key_ring.release(key_cursor);
    if constexpr (Program::kIsAdditive) {
      const float unit = program.to_logits(weights, staged);
      if (kStagesTable) fence_registers(weights), start_d_weights();
      program.to_weights(weights, unit, kept, flags & kPartial, shifts, large);
      fence_registers(weights);
    }
    wait_for_products<0>();
    if (!Program::kIgnoresValues) fence_registers(d_scores);
    shared.value_ring.release(value_cursor);
    if (flags & kLast) shared.query_ring.release(query_cursor);
    if constexpr (Program::kIsAdditive) {
      program.to_gradient(p, weights, d_scores, deltas, /*adds=*/true);
    } else {
      program.pull_back(p, weights, d_scores, kept, flags & kPartial, shift, delta, large,
                        /*adds=*/true);
    }
    if (Program::kOnlyMeasures) continue;
    uint32_t packed[C::kStepKeys / 4];
    pack<T>(packed, d_scores);
    start_add_a_b<T>(d_query, packed, shared.key[key_cursor.stage()]);
    wait_for_products<0>();
    fence_registers(d_query);
    fence_registers(packed);
    shared.key_ring.release(key_cursor);
    if (flags & kLast) {
      store_fragment<T>(d_query, {program.scale(), program.scale()}, shared.staging[consumer_warp],
                        p.d_query, at.batch, at.own, at.head);
      clear(d_query);
    }
  }
}

template <typename C>
__global__ void __launch_bounds__(kThreads, 1)
    query_gradient_kernel(const __grid_constant__ BackwardParams p,
                          const __grid_constant__ TensorMaps maps,
                          const __grid_constant__ Schedule schedule,
                          const __grid_constant__ Workspace workspace,
                          const __grid_constant__ Tables tables) {
  Storage<C>& shared = shared_storage<Storage<C>>();
  take_role<kConsumerRegisters>(
      [&] {
        shared.steps.template post_all<Axis::kQuery, C::kStepKeys>(p, tables, p.by_query, schedule,
                                                                   workspace);
      },
      [&](int producer) {
        if (producer == 1) {
          produce_queries({p.query, maps.query}, {p.d_out, maps.d_out}, shared);
        } else if (producer == 2) {
          produce_by_key(p, {p.key, maps.key}, shared.steps, shared.key, shared.key_ring, &tables);
        } else {
          produce_by_key(p, {p.value, maps.value}, shared.steps, shared.value, shared.value_ring);
        }
      },
      [&](int consumer_warp) JSA_INLINED { consume(p, tables, workspace, shared, consumer_warp); });
}

}  // namespace jsa::cuda::hopper::query_pass

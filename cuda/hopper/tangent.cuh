// Forward mode on Hopper, in five products a step. The warpgroups play ping-pong, so one's
// exponentials overlap the other's products.
#pragma once

#include "cuda/device/mma.cuh"
#include "cuda/device/tangent.cuh"
#include "cuda/hopper/producer.cuh"
#include "cuda/hopper/shared_storage.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace jsa::cuda::hopper::tangent_pass {

template <typename T_, int kHeadSize_>
struct Config {
  using T = T_;
  static constexpr int kHeadSize = kHeadSize_;
  // Every tile comes with its tangent, so shared memory holds half as many stages.
  static constexpr int kStepKeys = kHeadSize <= 64 ? 128 : kHeadSize == 128 ? 64 : 32;
  static constexpr int kStages = kHeadSize <= 128 ? 2 : 1;
  // Q stays in registers, or steps of 64 keys would be bound by shared memory's bandwidth.
  static constexpr bool kHoldsQuery = kHeadSize == 128 && kOnlyDrops;
  // For the same reason, steps of 32 keys multiply Q by the keys and their tangent in one product.
  static constexpr bool kStacksKeys = kHeadSize == 256;
  // 224 leaves the scheduler enough registers not to spill. A program needs them more.
  static constexpr int kConsumerRegisters = kHeadSize <= 128 && !Program::kIsCompiled ? 224 : 232;
  using QueryTile = SharedTile<kTile, kHeadSize>;
  using KeyTile = SharedTile<kStepKeys, kHeadSize>;
  using ValueTile = KeyTile;
};

// An operand and its tangent.
template <typename Tile>
struct Dual {
  Tile tiles[2];

  JSA_DEVICE const Tile& operator[](int i) const { return tiles[i]; }

  JSA_DEVICE void load(int i, Operand<> operand, TileOrigin origin, Barrier& loaded) {
    operand.load(tiles[i], origin, loaded);
  }
};

// A Dual stacked as the upper and lower rows of one tile. A product sees only the operand's rows,
// unless it is given `both()`.
template <typename Tile>
struct StackedDual : SharedTile<2 * Tile::kRows, Tile::kColumns> {
  using Both = SharedTile<2 * Tile::kRows, Tile::kColumns>;
  static constexpr int kRows = Tile::kRows;

  JSA_DEVICE const Both& both() const { return *this; }

  JSA_DEVICE void load(int i, Operand<> operand, TileOrigin origin, Barrier& loaded) {
    operand.template load<Both, kRows>(*this, origin, loaded, i * kRows);
  }
};

template <typename C>
struct Storage {
  using KeyTile = typename C::KeyTile;

  Dual<typename C::QueryTile> query[1];
  std::conditional_t<C::kStacksKeys, StackedDual<KeyTile>, Dual<KeyTile>> key[C::kStages];
  Dual<KeyTile> value[C::kStages];
  char staging[kConsumerWarps][kStoreStagingBytes];
  Ring<1> query_ring;
  Ring<C::kStages> key_ring, value_ring;
  StepQueue steps;

  JSA_DEVICE void init() {
    query_ring.init(kConsumerThreads);
    key_ring.init(kConsumerWarps);
    value_ring.init(kConsumerWarps);
    steps.init(/*producers=*/3);
  }
};

template <Axis kAxis, template <typename> class AnyDual, typename Tile, int kStages>
JSA_DEVICE void produce_duals(const TangentParams& p, const Operand<> (&operands)[2],
                              StepQueue& steps, AnyDual<Tile> (&duals)[kStages],
                              Ring<kStages>& ring) {
  Cursor<kStages> cursor;
  steps.for_each([&](const PostedStep& step) {
    if (kAxis == Axis::kQuery && !(step.flags & kFirst)) return;
    const TileOrigin origin = kAxis == Axis::kQuery
                                  ? TileOrigin{step.batch, step.own_start, step.head}
                                  : TileOrigin{step.batch, step.start, p.key_head(step.head)};
    JSA_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (kStages == 1) operands[i].prefetch<Tile>(origin);
    }
    Barrier& loaded = ring.acquire(cursor);
    JSA_UNROLL
    for (int i = 0; i < 2; ++i) duals[cursor.stage()].load(i, operands[i], origin, loaded);
    ring.commit(cursor);
    // The epilogue reads the output, and both warpgroups would wait while it came from memory.
    if (kAxis == Axis::kQuery) prefetch_rows<kTile>(p.out, origin);
  });
}

template <typename C>
JSA_DEVICE void consume(const TangentParams& p, const Tables& tables, Storage<C>& shared,
                        int consumer_warp) {
  using T = typename C::T;
  const int group = consumer_warp / 4;
  StepQueue::State step_cursor;
  Cursor<1> query_cursor;
  Cursor<C::kStages> key_cursor, value_cursor;
  TangentSums<T, C::kHeadSize> sums;
  uint32_t held[C::kHeadSize / 16][4];
  if (group == 1) pass_turn(group);
  for (uint32_t flags; !((flags = shared.steps.wait(step_cursor)) & kEnd);
       shared.steps.pop(step_cursor)) {
    const PostedStep& step = shared.steps[step_cursor];
    const Origin at{step.batch, step.head, step.own_start + 16 * consumer_warp, step.start};
    if (flags & kFirst) sums.begin(p, at);
    KeptEntries<C::kStepKeys> kept;
    load_kept<Axis::kQuery>(kept, p, step, flags, at, step.mask.plan_bits);
    const StepScores<T, Axis::kQuery, C::kStepKeys> program(
        {p, tables, step.scores(p, tables), at});
    if (flags & kMasked) program.narrow(kept);

    float scores[C::kStepKeys / 2], d_scores[C::kStepKeys / 2];
    const auto& query = shared.query[0];
    const auto& key = shared.key[key_cursor.stage()];
    if (flags & kFirst) {
      shared.query_ring.wait(query_cursor);
      if constexpr (C::kHoldsQuery) {
        JSA_UNROLL
        for (int i = 0; i < C::kHeadSize / 16; ++i) {
          load_matrices<false>(
              held[i], query[0].address(16 * consumer_warp + lane() % 16, 2 * i + lane() / 16));
        }
      }
    }
    shared.key_ring.wait(key_cursor);
    take_turn(group);
    if constexpr (C::kStacksKeys) {
      float stacked[C::kStepKeys];
      start_a_bt<T>(d_scores, query[1], 64 * group, key);
      start_a_bt<T>(stacked, query[0], 64 * group, key.both());
      pass_turn(group);
      wait_for_products<0>();
      fence_registers(stacked);
      fence_registers(d_scores);
      JSA_UNROLL
      for (int i = 0; i < C::kStepKeys / 2; ++i) {
        scores[i] = stacked[i];
        d_scores[i] += stacked[C::kStepKeys / 2 + i];
      }
    } else {
      start_a_bt<T>(d_scores, query[1], 64 * group, key[0]);
      if constexpr (C::kHoldsQuery) {
        start_a_bt<T>(scores, held, key[0]);
        start_a_bt<T, /*kAdds=*/true>(d_scores, held, key[1]);
      } else {
        start_a_bt<T>(scores, query[0], 64 * group, key[0]);
        start_a_bt<T, /*kAdds=*/true>(d_scores, query[0], 64 * group, key[1]);
      }
      pass_turn(group);
      wait_for_products<0>();
      fence_registers(scores);
      fence_registers(d_scores);
    }
    shared.key_ring.release(key_cursor);
    if (flags & kLast) shared.query_ring.release_each(query_cursor);
    uint32_t weights[C::kStepKeys / 4], d_weights[C::kStepKeys / 4];
    sums.weigh(p, at, program, kept, flags & kPartial, scores, d_scores, weights, d_weights);
    fence_registers(sums.d_lse);
    fence_registers(weights);
    fence_registers(d_weights);
    shared.value_ring.wait(value_cursor);
    take_turn(group);
    start_add_a_b<T>(sums.d_out[0], d_weights, shared.value[value_cursor.stage()][0]);
    start_add_a_b<T>(sums.d_out[0], weights, shared.value[value_cursor.stage()][1]);
    pass_turn(group);
    wait_for_products<0>();
    fence_registers(sums.d_out[0]);
    fence_registers(weights);
    fence_registers(d_weights);
    shared.value_ring.release(value_cursor);
    if (flags & kLast) sums.store(p, at, shared.staging[consumer_warp]);
  }
}

template <typename C>
__global__ void __launch_bounds__(kThreads, 1)
    tangent_kernel(const __grid_constant__ TangentParams p, const __grid_constant__ TensorMaps maps,
                   const __grid_constant__ TensorMaps d_maps,
                   const __grid_constant__ Schedule schedule,
                   const __grid_constant__ Workspace workspace,
                   const __grid_constant__ Tables tables) {
  Storage<C>& shared = shared_storage<Storage<C>>();
  take_role<C::kConsumerRegisters>(
      [&] {
        Scheduler<Axis::kQuery, C::kStepKeys>(p, tables, p.by_query, shared.steps)
            .post_all(schedule, workspace.counter);
      },
      [&](int producer) {
        if (producer == 1) {
          produce_duals<Axis::kQuery>(p, {{p.query, maps.query}, {p.along.query, d_maps.query}},
                                      shared.steps, shared.query, shared.query_ring);
        } else if (producer == 2) {
          produce_duals<Axis::kKey>(p, {{p.key, maps.key}, {p.along.key, d_maps.key}}, shared.steps,
                                    shared.key, shared.key_ring);
        } else {
          produce_duals<Axis::kKey>(p, {{p.value, maps.value}, {p.along.value, d_maps.value}},
                                    shared.steps, shared.value, shared.value_ring);
        }
      },
      [&](int consumer_warp) JSA_INLINED { consume(p, tables, shared, consumer_warp); });
}

}  // namespace jsa::cuda::hopper::tangent_pass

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
class Consumer {
  using T = typename C::T;
  using Values = QueryValues<Axis::kQuery, float, C::kStepKeys / 2>;
  using Staged = StagedTable<Axis::kQuery, C::kStepKeys>;
  static constexpr bool kStagesTable = Staged::kIsUsed && Program::kIsAdditive;

  // What a work item's steps share. A warp scheduler has only two consumer warps, so each
  // instruction or load in a step shows in the time.
  struct Item {
    Origin at;
    HeadScores<float> head;
    const float *shift, *delta;
    Values shifts, deltas;
    const Statistics<float>* large;
  };

 public:
  JSA_DEVICE Consumer(const BackwardParams& p, const Tables& tables, Storage<C>& shared,
                      int consumer_warp)
      : p_(p), tables_(tables), shared_(shared), warp_(consumer_warp) {}

  JSA_DEVICE void run(const Workspace& workspace) {
    for (wait_for_step(); !(flags_ & kEnd);) {
      const PostedStep& first = shared_.steps[step_cursor_];
      const Origin at{first.batch, first.head, first.own_start + 16 * warp_, 0};
      const int64_t row = workspace_row(p_, at.batch, at.head, at.own);
      const float* const shift = static_cast<float*>(workspace.shift) + row;
      const float* const delta = static_cast<float*>(workspace.delta) + row;
      const Item item{at,
                      first.scores(p_, tables_),
                      shift,
                      delta,
                      Values(shift),
                      Values(delta),
                      large_rows<Axis::kQuery, C::kStepKeys / 2>(shift, workspace, row)};
      clear(d_query_);
      row_sums_ = {};
      shared_.query_ring.wait(query_cursor_);
      do {
        step(item);
      } while (!(flags_ & (kFirst | kEnd)));
      if (Program::kOnlyMeasures) continue;
      store_fragment<T>(d_query_, {item.head.scale, item.head.scale}, shared_.staging[warp_],
                        p_.d_query, at.batch, at.own, at.head);
    }
  }

 private:
  JSA_DEVICE void step(const Item& item) {
    const uint32_t flags = flags_;
    const PostedStep& step = shared_.steps[step_cursor_];
    const Origin at{item.at.batch, item.at.head, item.at.own, step.start};
    KeptEntries<C::kStepKeys> kept;
    if (flags & kPartial) load_kept<Axis::kQuery>(kept, p_, step, flags, at, step.mask.plan_bits);
    const StepScores<T, Axis::kQuery, C::kStepKeys> program({p_, tables_, item.head, at});
    if (flags & kMasked) program.narrow(kept);
    shared_.steps.pop(step_cursor_);

    float weights[C::kStepKeys / 2], d_scores[C::kStepKeys / 2];
    const int first_row = warp_ / 4 * 64;
    const auto start_d_weights = [&] {
      if (Program::kIgnoresValues) return;
      shared_.value_ring.wait(value_cursor_);
      start_a_bt<T>(d_scores, shared_.d_out, first_row, shared_.value[value_cursor_.stage()]);
    };
    shared_.key_ring.wait(key_cursor_);
    start_a_bt<T>(weights, shared_.query, first_row, shared_.key[key_cursor_.stage()]);
    // A staged table takes dP's registers, so that product starts only after the logits are made.
    if (!kStagesTable) start_d_weights();
    if (kStagesTable) staged_.rearrange(shared_.staging[warp_]);
    wait_for_products<kStagesTable || Program::kIgnoresValues ? 0 : 1>();
    fence_registers(weights);
    if (Program::kOnlyMeasures) shared_.key_ring.release(key_cursor_);
    if constexpr (Program::kIsAdditive) {
      const float unit = program.to_logits(weights, staged_);
      if (kStagesTable) fence_registers(weights), start_d_weights();
      if (Program::kOnlyMeasures) wait_for_step();
      program.to_weights(weights, unit, kept, flags & kPartial, item.shifts, item.large);
      fence_registers(weights);
    }
    if (!Program::kIgnoresValues) {
      wait_for_products<0>();
      fence_registers(d_scores);
      shared_.value_ring.release(value_cursor_);
    }
    if (flags & kLast) shared_.query_ring.release(query_cursor_);
    if constexpr (Program::kIsAdditive) {
      row_sums_.is_last = flags & kLast;
      program.to_gradient(p_, weights, d_scores, item.deltas, /*adds=*/true, &row_sums_);
    } else {
      program.pull_back(p_, weights, d_scores, kept, flags & kPartial, item.shift, item.delta,
                        item.large, /*adds=*/true);
    }
    if (Program::kOnlyMeasures) {
      if (!Program::kIsAdditive) wait_for_step();
      return;
    }
    uint32_t packed[C::kStepKeys / 4];
    pack<T>(packed, d_scores);
    start_add_a_b<T>(d_query_, packed, shared_.key[key_cursor_.stage()]);
    wait_for_step();
    wait_for_products<0>();
    fence_registers(d_query_);
    fence_registers(packed);
    shared_.key_ring.release(key_cursor_);
  }

  JSA_DEVICE void wait_for_step() {
    flags_ = shared_.steps.wait(step_cursor_);
    if (kStagesTable) staged_.start_loads(p_, tables_, shared_.steps[step_cursor_], 16 * warp_);
  }

  const BackwardParams& p_;
  const Tables& tables_;
  Storage<C>& shared_;
  const int warp_;

  StepQueue::State step_cursor_;
  Cursor<1> query_cursor_;
  Cursor<C::kStages> key_cursor_, value_cursor_;
  uint32_t flags_;
  Staged staged_;
  RowSums<float> row_sums_;
  float d_query_[C::kHeadSize / 2];
};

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
        Scheduler<Axis::kQuery, C::kStepKeys>(p, tables, p.by_query, shared.steps)
            .post_all(schedule, workspace.counter);
      },
      [&](int producer) {
        if (producer == 1) {
          produce_queries({p.query, maps.query}, {p.d_out, maps.d_out}, shared);
        } else if (producer == 2) {
          produce_by_key(p, {p.key, maps.key}, shared.steps, shared.key, shared.key_ring, &tables);
        } else if (Program::kIgnoresValues) {
          shared.steps.for_each([](const PostedStep&) {});
        } else {
          produce_by_key(p, {p.value, maps.value}, shared.steps, shared.value, shared.value_ring);
        }
      },
      [&](int consumer_warp)
          JSA_INLINED { Consumer<C>(p, tables, shared, consumer_warp).run(workspace); });
}

}  // namespace jsa::cuda::hopper::query_pass

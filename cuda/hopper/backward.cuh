// The backward pass on Hopper. A block owns a tile of keys, keeps dK and dV in registers, and
// streams queries. A step has five products:
//   S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q    dQ += dS K
// Scores have keys as rows, so that P^T and dS^T feed the next products from registers. Each step's
// dQ is added to float32 sums by TMA, and a last kernel rounds those.
//
// dQ needs the dS of both warpgroups, through shared memory. It is computed one step late, so that
// neither waits for the other, and one's exponentials overlap the other's products.
#pragma once

#include "cuda/device/scores.cuh"
#include "cuda/hopper/config.cuh"
#include "cuda/hopper/producer.cuh"
#include "cuda/hopper/shared_storage.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace jsa::cuda::hopper::backward_pass {

// With any fewer, ptxas serialises the wgmmas. The scheduler warp spills, but has time to spare.
constexpr int kConsumerRegisters = 240;

template <typename T_, int kHeadSize_, Variant kVariant_>
struct Config {
  using T = T_;
  static constexpr int kHeadSize = kHeadSize_;
  static constexpr Variant kVariant = kVariant_;
  static constexpr bool kMayReorder = kVariant == Variant::kFull,
                        kMayMask = kVariant != Variant::kBare;
  // The warpgroups take 64 keys each. Where their dK and dV would not fit in registers, both take
  // the same 64 keys, and half of the columns each.
  static constexpr bool kShareKeys = kHeadSize > 192;
  static constexpr int kOwnKeys = kShareKeys ? 64 : 128;
  static constexpr int kOwnColumns = kShareKeys ? kHeadSize / 2 : kHeadSize;
  static constexpr int kOwnValueColumns = kShareKeys ? kOwnColumns : value_size(kHeadSize);
  // The warpgroups split dQ by rows if a step has 128 queries, else by columns.
  static constexpr int kStepQueries = kHeadSize <= 64 ? 128 : 64;
  static constexpr int kQueryColumns = kStepQueries == 128 ? kHeadSize : kHeadSize / 2;
  // Where dK and dV leave registers for only half of a step's scores, it takes two rounds.
  static constexpr int kRounds = kHeadSize == 192 ? 2 : 1;
  // A warpgroup computes its dQ in panels of so many columns: no more fit in registers.
  static constexpr int kPanelColumns = kRounds == 2 ? 32 : lesser(kQueryColumns, 64);
  // These three are as large as shared memory allows.
  static constexpr int kKeyStages = kHeadSize <= 64 ? 2 : 1;
  static constexpr int kStages = kHeadSize == 96 || kHeadSize == 128 ? 3 : 2;
  static constexpr int kStagedColumns = kShareKeys ? 32 : kPanelColumns;
  using KeyTile = SharedTile<kOwnKeys, kHeadSize, lesser(kQueryColumns, 64)>;
  using QueryTile = SharedTile<kStepQueries, kHeadSize>;
  using ValueTile = SharedTile<kOwnKeys, value_size(kHeadSize)>;
  using OutTile = SharedTile<kStepQueries, value_size(kHeadSize)>;
};

template <typename C>
struct Storage {
  typename C::KeyTile key[C::kKeyStages];
  typename C::ValueTile value[C::kKeyStages];
  typename C::QueryTile query[C::kStages];
  typename C::OutTile d_out[C::kStages];
  // Double-buffered: one warpgroup may write a step's dS while the other still reads the last one.
  SharedTile<C::kOwnKeys, C::kStepQueries> d_scores[2];
  char staging[kConsumerWarps][16 * C::kStagedColumns * sizeof(float)];
  alignas(16) float shift[C::kStages][C::kStepQueries], delta[C::kStages][C::kStepQueries];
  Ring<C::kKeyStages> key_ring;
  Ring<C::kStages> query_ring;
  Barrier d_scores_written;
  StepQueue steps;
  static_assert(sizeof(staging[0]) >= kStoreStagingBytes);

  JSA_DEVICE void init() {
    key_ring.init(kConsumerWarps);
    query_ring.init(kConsumerThreads, /*producers=*/2);
    d_scores_written.init(kConsumerWarps);
    steps.init(/*producers=*/3);
  }
};

// The float32 dQ of 16 queries from `column` on. Each 8 columns are a float4 for each lane.
template <typename C>
JSA_DEVICE float* query_sums(const Workspace& workspace, int64_t first_row, int column) {
  return workspace.d_query + first_row * C::kHeadSize + 16 * column;
}

template <typename C>
JSA_DEVICE void produce_keys(const BackwardParams& p, Operand<C::kMayReorder> key,
                             Operand<C::kMayReorder> value, Storage<C>& shared) {
  Cursor<C::kKeyStages> cursor;
  shared.steps.for_each([&](const PostedStep& step) {
    if ((step.flags & (kFirst | kNoTiles)) != kFirst) return;
    const TileOrigin origin{step.batch, step.own_start, p.key_head(step.head)};
    if (C::kKeyStages == 1) {
      key.template prefetch<typename C::KeyTile>(origin);
      value.template prefetch<typename C::ValueTile>(origin);
    }
    Barrier& loaded = shared.key_ring.acquire(cursor);
    key.load(shared.key[cursor.stage()], origin, loaded);
    value.load(shared.value[cursor.stage()], origin, loaded);
    shared.key_ring.commit(cursor);
  });
}

// Two producers fill each stage of queries: one loads Q and the shifts, the other dO and delta. The
// one that is given `tables` also prefetches those.
template <typename C, typename Tile>
JSA_DEVICE void produce_by_query(const BackwardParams& p, Operand<C::kMayReorder> operand,
                                 const void* numbers, Tile (&tiles)[C::kStages],
                                 float (&staged)[C::kStages][C::kStepQueries], Storage<C>& shared,
                                 const Tables* tables = nullptr) {
  Cursor<C::kStages> cursor;
  shared.steps.for_each([&](const PostedStep& step) {
    if (step.flags & kNoTiles) return;
    const int64_t row = workspace_row(p, step.batch, step.head, step.start);
    Barrier& loaded = shared.query_ring.acquire(cursor);
    if (elect_one())
      load_array(staged[cursor.stage()], static_cast<const float*>(numbers) + row, loaded);
    operand.load(tiles[cursor.stage()], {step.batch, step.start, step.head}, loaded);
    shared.query_ring.commit(cursor);
    if (tables) prefetch_tables<Axis::kKey, C::kOwnKeys, C::kStepQueries>(p, *tables, step);
  });
}

template <typename C>
class Consumer {
  using T = typename C::T;
  static constexpr int kRoundQueries = C::kStepQueries / C::kRounds, kScores = kRoundQueries / 2;
  static constexpr int kLastPanel = C::kQueryColumns / C::kPanelColumns - 1;

 public:
  JSA_DEVICE Consumer(const BackwardParams& p, const Tables& tables, const Workspace& workspace,
                      Storage<C>& shared, int consumer_warp)
      : p_(p),
        tables_(tables),
        workspace_(workspace),
        shared_(shared),
        warp_(consumer_warp),
        scale_(p.scale) {}

  JSA_DEVICE void run() {
    for (wait_for_step(); !(flags_ & kEnd);) {
      const PostedStep& first = shared_.steps[step_cursor_];
      const int head = first.head / p_.heads_per_d_key;
      const int batch = first.batch, place = first.own_start + own_row();
      clear(d_key_);
      clear(d_value_);
      RowTokens<C::kMayReorder> tokens;
      if (flags_ & kNoTiles) {
        tokens = {p_.d_key, batch, place};
        next_step();
      } else {
        shared_.key_ring.wait(key_cursor_);
        if constexpr (Program::kIsLong) {
          // One copy of the step. The first then makes a dQ from stale dS, which is added nowhere.
          sums_ = nullptr;
          do {
            step</*kAfterAnother=*/true>();
          } while (!(flags_ & (kFirst | kEnd)));
        } else {
          step</*kAfterAnother=*/false>();
          while (!(flags_ & (kFirst | kEnd))) step</*kAfterAnother=*/true>();
        }
        tokens = {p_.d_key, batch, place};
        wait_for_d_scores();
        JSA_UNROLL
        for (int panel = 0; panel <= kLastPanel; ++panel) {
          Panel d_query;
          start_d_query(d_query, panel);
          wait_for_products<0>();
          if (panel == kLastPanel) shared_.key_ring.release(key_cursor_);
          add_to_sums(d_query, panel, [] {});
        }
      }
      store(tokens, batch, head);
    }
    wait_for_reduce_reads();
  }

 private:
  using Values = QueryValues<Axis::kKey, float, kScores>;
  using Panel = float[C::kPanelColumns / 2];
  using Staged = StagedTable<Axis::kKey, kRoundQueries>;
  static constexpr bool kStagesTable = Staged::kIsUsed && Program::kIsAdditive;

  template <bool kAfterAnother>
  JSA_DEVICE void step() {
    round<kAfterAnother, 0>();
    if constexpr (C::kRounds == 2) round<kAfterAnother, 1>();
  }

  // A round also computes one or two panels of the previous step's dQ.
  template <bool kAfterAnother, int kRound>
  JSA_DEVICE void round() {
    constexpr bool kEndsStep = kRound + 1 == C::kRounds;
    constexpr int kFirstQuery = kRound * kRoundQueries, kPanel = kEndsStep ? kLastPanel : 0;
    constexpr bool kHasTwoPanels = kAfterAnother && kPanel > kRound;
    const int stage = query_cursor_.stage(), first_key = own_row() / 64 * 64;
    const PostedStep& step = shared_.steps[step_cursor_];
    const Origin at{step.batch, step.head, step.own_start + own_row(), step.start + kFirstQuery};
    const TileRows<kRoundQueries, typename C::QueryTile> query{shared_.query[stage], kFirstQuery};
    const TileRows<kRoundQueries, typename C::OutTile> d_out{shared_.d_out[stage], kFirstQuery};
    const float* const shifts = shared_.shift[stage] + kFirstQuery;
    const float* const deltas = shared_.delta[stage] + kFirstQuery;
    KeptEntries<kRoundQueries> kept;
    // Run-time masking goes before the products, while their registers are still free.
    const uint32_t excludes = C::kMayMask ? flags_ & kExcludes : 0;
    if (C::kMayMask && (flags_ & kMasked))
      load_kept<Axis::kKey>(kept, p_, step, kMasked | excludes, at, nullptr);
    const StepScores<T, Axis::kKey, kRoundQueries> program(
        {p_, tables_, step.scores(p_, tables_), at});
    if (flags_ & kMasked) program.narrow(kept);

    float weights[kScores], d_scores[kScores];
    if (kRound == 0) shared_.query_ring.wait(query_cursor_);
    const Values shift(shifts);
    start_a_bt<T>(weights, shared_.key[key_cursor_.stage()], first_key, query);
    const auto start_d_weights = [&] {
      start_a_bt<T>(d_scores, shared_.value[key_cursor_.stage()], first_key, d_out);
    };
    // A staged table takes dP's registers, so that product starts only after the logits are made.
    if (!kStagesTable) start_d_weights();
    if ((flags_ & (kPartial | kMasked)) == kPartial) {
      const uint32_t* const bits = step.mask.plan_bits;
      __builtin_assume(__isGlobal(bits));
      load_kept<Axis::kKey>(kept, p_, step, kPartial | excludes,
                            {0, 0, own_row() + step.own_start, step.start + kFirstQuery}, bits);
    }
    if (kStagesTable) {
      wait_for_reduce_reads();
      staged_.rearrange(shared_.staging[warp_]);
    }
    wait_for_products<kStagesTable ? 0 : 1>();
    fence_registers(weights);
    if constexpr (Program::kIsAdditive) {
      const float unit = Program::kIsCompiled ? program.to_logits(weights, staged_) : scale_;
      if (kStagesTable) fence_registers(weights), start_d_weights();
      if (flags_ & (kPartial | kLarge)) {
        kept.drop_others(weights);
        if ((flags_ & kLarge) && any_large_row<Axis::kKey, kScores>(shifts))
          shift_large_rows<T, Axis::kKey>(weights, unit, workspace_.statistics,
                                          first_row(step) + kFirstQuery);
      }
      recompute_weights<T>(weights, unit, shift);
    }
    if (kAfterAnother && kRound == 0 && has_sums()) wait_for_d_scores();
    wait_for_products<0>();
    fence_registers(d_scores);
    const bool adds = !C::kShareKeys || group() == 0;
    if constexpr (Program::kIsAdditive) {
      program.to_gradient(p_, weights, d_scores, Values(deltas), adds);
    } else {
      const auto* const large =
          flags_ & kLarge
              ? large_rows<Axis::kKey, kScores>(shifts, workspace_, first_row(step) + kFirstQuery)
              : nullptr;
      program.pull_back(p_, weights, d_scores, kept, flags_ & kPartial, shifts, deltas, large,
                        adds);
    }
    uint32_t packed_weights[kScores / 2], packed_d_scores[kScores / 2];
    pack<T>(packed_d_scores, d_scores);
    pack<T>(packed_weights, weights);
    // Before the products, or ptxas puts off the arithmetic above and runs out of registers.
    if (adds)
      store_packed(shared_.d_scores[d_scores_read_ % 2], packed_d_scores, own_row(), kFirstQuery);
    __syncwarp();

    Panel d_query;
    if (kAfterAnother) start_d_query(d_query, kRound);
    start_add_a_b<T>(d_value_, packed_weights, d_out, own_value_column());
    if (kHasTwoPanels) {
      wait_for_products<1>();
      add_to_sums(d_query, kRound, [] {});
      start_d_query(d_query, kPanel);
    }
    start_add_a_b<T>(d_key_, packed_d_scores, query, own_column());
    const int64_t row = first_row(step) + first_query() + warp_ % 4 * 16;

    // This also says that the warp has read the previous dS, which the next step overwrites.
    const auto announce_d_scores = [&] {
      if (kEndsStep) shared_.d_scores_written.arrive();
    };
    if (kAfterAnother) {
      wait_for_products<kHasTwoPanels ? 1 : 2>();
      add_to_sums(d_query, kPanel, announce_d_scores);
    } else if (kEndsStep) {
      after_fence(announce_d_scores);
    }
    if (kEndsStep) {
      sums_ = query_sums<C>(workspace_, row, first_column());
      next_step();
    }

    wait_for_products<0>();
    fence_registers(d_key_);
    fence_registers(d_value_);
    fence_registers(packed_weights);
    fence_registers(packed_d_scores);
    if (kEndsStep) shared_.query_ring.release_each(query_cursor_);
  }

  // Recomputed from the queue each time, so that no registers hold it through the products.
  JSA_DEVICE int64_t first_row(const PostedStep& step) const {
    return workspace_row(p_, step.batch, step.head, step.start);
  }

  JSA_DEVICE void next_step() {
    shared_.steps.pop(step_cursor_);
    wait_for_step();
  }

  JSA_DEVICE void wait_for_step() {
    flags_ = shared_.steps.wait(step_cursor_);
    if (kStagesTable) staged_.start_loads(p_, tables_, shared_.steps[step_cursor_], own_row());
  }

  // Waits until every warp has written the previous step's dS.
  JSA_DEVICE void wait_for_d_scores() { shared_.d_scores_written.wait(d_scores_read_++ % 2); }

  // Starts a panel of the previous step's dQ.
  JSA_DEVICE void start_d_query(Panel& d_query, int panel) {
    start_at_b<T>(d_query, shared_.d_scores[(d_scores_read_ - 1) % 2], first_query(),
                  shared_.key[key_cursor_.stage()], first_column() + panel * C::kPanelColumns);
  }

  // Adds a panel to the float32 dQ by TMA. A proxy fence is slow, so `also` reuses the last one.
  template <typename Also>
  JSA_DEVICE void add_to_sums(Panel& d_query, int panel, Also also) {
    fence_registers(d_query);
    float4* const staging = reinterpret_cast<float4*>(shared_.staging[warp_]);
    JSA_UNROLL
    for (int column = 0; column < C::kPanelColumns; column += C::kStagedColumns) {
      wait_for_reduce_reads();
      JSA_UNROLL
      for (int j = 0; j < C::kStagedColumns / 8; ++j) {
        const float* entries = d_query + column / 2 + 4 * j;
        staging[32 * j + lane()] = {entries[0], entries[1], entries[2], entries[3]};
      }
      after_fence([&] {
        if (column + C::kStagedColumns == C::kPanelColumns) also();
        // With `reproducible`, query_gradient.cu does it again, in a fixed order.
        if (p_.reproducible || !has_sums()) return;
        start_reduce_add(sums_ + 16 * (panel * C::kPanelColumns + column), staging,
                         sizeof(shared_.staging[0]));
      });
    }
  }

  // Runs `action` in one lane, once tensor cores and TMA can see what the warp wrote.
  template <typename Action>
  JSA_DEVICE static void after_fence(Action action) {
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) action();
    // Without this, ptxas assumes that the lanes stay diverged, and keeps no descriptor in uniform
    // registers.
    __syncwarp();
  }

  JSA_DEVICE void store(const RowTokens<C::kMayReorder>& tokens, int batch, int head) {
    const float scale = scale_of<float>(p_, batch), boost = boost_of<float>(p_);
    // TMA may still be reading the staging memory. Unless the warpgroups share keys, the warp's own
    // rows of the next dS buffer are free, and using those avoids the wait.
    char* const staging =
        C::kShareKeys ? shared_.staging[warp_]
                      : shared_.d_scores[d_scores_read_ % 2].bytes + warp_ * kStoreStagingBytes;
    if (C::kShareKeys) wait_for_reduce_reads();
    store_by_key<T>(d_value_, boost, staging, p_.d_value, tokens, batch, head, own_value_column());
    store_by_key<T>(d_key_, scale, staging, p_.d_key, tokens, batch, head, own_column());
  }

  JSA_DEVICE bool has_sums() const { return !Program::kIsLong || sums_; }
  JSA_DEVICE int group() const { return warp_ / 4; }
  JSA_DEVICE int own_row() const { return 16 * warp_ % C::kOwnKeys; }
  JSA_DEVICE int own_column() const { return C::kShareKeys ? C::kOwnColumns * group() : 0; }
  JSA_DEVICE int own_value_column() const {
    return C::kShareKeys ? C::kOwnValueColumns * group() : 0;
  }

  // Where this warpgroup's half of dQ starts.
  JSA_DEVICE int first_query() const { return C::kStepQueries == 128 ? 64 * group() : 0; }
  JSA_DEVICE int first_column() const {
    return C::kStepQueries == 128 ? 0 : C::kQueryColumns * group();
  }

  const BackwardParams& p_;
  const Tables& tables_;
  const Workspace& workspace_;
  Storage<C>& shared_;
  const int warp_;
  const float scale_;

  StepQueue::State step_cursor_;
  Cursor<C::kKeyStages> key_cursor_;
  Cursor<C::kStages> query_cursor_;
  uint32_t flags_;
  uint32_t d_scores_read_ = 0;
  Staged staged_;
  float* sums_;  // the float32 dQ of the previous step's queries

  float d_key_[C::kOwnColumns / 2], d_value_[C::kOwnValueColumns / 2];
};

// The whole block calls this once. If the call has no large row (see Base), no step checks for one.
JSA_DEVICE bool any_large_row_in_call(const BackwardParams& p, const Workspace& workspace) {
  const uint32_t* const by_tile = reinterpret_cast<const uint32_t*>(workspace.any_large);
  const int tiles = workspace_row(p, p.batch, 0, 0) / kTile;
  uint32_t found = 0;
  _Pragma("unroll 8")
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads) found |= __ldg(by_tile + tile);
  return __syncthreads_or(found);
}

template <typename C>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams p,
                    const __grid_constant__ TensorMaps maps,
                    const __grid_constant__ Schedule schedule,
                    const __grid_constant__ Workspace workspace,
                    const __grid_constant__ Tables tables) {
  Storage<C>& shared = shared_storage<Storage<C>>();
  const uint32_t always = any_large_row_in_call(p, workspace) ? kLarge : 0;
  take_role<kConsumerRegisters>(
      [&] {
        Scheduler<Axis::kKey, C::kStepQueries>(p, tables, p.by_key, shared.steps)
            .post_all(schedule, workspace.counter, always);
      },
      [&](int producer) {
        if (producer == 1) {
          produce_keys(p, {p.key, maps.key}, {p.value, maps.value}, shared);
        } else if (producer == 2) {
          produce_by_query(p, {p.query, maps.query}, workspace.shift, shared.query, shared.shift,
                           shared, &tables);
        } else {
          produce_by_query(p, {p.d_out, maps.d_out}, workspace.delta, shared.d_out, shared.delta,
                           shared);
        }
      },
      [&](int consumer_warp)
          JSA_INLINED { Consumer<C>(p, tables, workspace, shared, consumer_warp).run(); });
}

}  // namespace jsa::cuda::hopper::backward_pass

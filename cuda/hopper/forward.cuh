// The forward pass on Hopper. Each consumer warpgroup owns 64 of a tile's 128 queries.
//
// The softmax overlaps the products in two ways. A warpgroup starts a step's Q K^T together with
// the previous step's P V, and runs the softmax while P V is in flight. And the two warpgroups play
// ping-pong with the tensor cores. The pipeline runs on from one work item to the next, so the
// epilogue overlaps in the same way, and short block rows cost no more per tile than long.
#pragma once

#include "cuda/device/scores.cuh"
#include "cuda/hopper/config.cuh"
#include "cuda/hopper/producer.cuh"
#include "cuda/hopper/shared_storage.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace jsa::cuda::hopper::forward_pass {

template <typename T_, int kHeadSize_, Variant kVariant_>
struct Config {
  using T = T_;
  static constexpr int kHeadSize = kHeadSize_;
  static constexpr Variant kVariant = kVariant_;
  static constexpr bool kMayReorder = kVariant == Variant::kFull,
                        kMayMask = kVariant != Variant::kBare;
  static constexpr int kStepKeys = kHeadSize <= 192 ? 128 : 64;
  static constexpr int kQueryStages = kHeadSize <= 128 ? 2 : 1;
  static constexpr int kStages = kHeadSize <= 64 ? 4 : 2;
  // Whether bit masks are copied to shared memory. At head size 192, the tiles leave no room.
  static constexpr bool kStagesBits = kHeadSize != 192;
  // With small heads, the softmax outlasts the products. P V is then started in slices, between the
  // exponentials.
  static constexpr bool kSlicesValues = kHeadSize <= 64 && kOnlyDrops;
  // Small heads leave spare registers, into which the results to merge with are loaded early.
  static constexpr bool kLoadsEarly = kHeadSize <= 64 && kVariant == Variant::kFull && kOnlyDrops;
  // Small heads leave the scheduler enough registers not to spill: on short block rows it sets the
  // pace. Their last step, too, is worth a place in the steady loop.
  static constexpr bool kIsSmall = kHeadSize <= 96 && kOnlyDrops && !Program::kIsLong;
  // With reordering, the scheduler would spill at head size 128 too. A program needs the registers.
  static constexpr bool kSparesRegisters =
      kIsSmall || (kHeadSize == 128 && kMayReorder && !Program::kIsCompiled);
  static constexpr int kConsumerRegisters = kSparesRegisters ? 224 : 232;
  using QueryTile = SharedTile<kTile, kHeadSize>;
  using KeyTile = SharedTile<kStepKeys, kHeadSize>;
  using ValueTile = SharedTile<kStepKeys, value_size(kHeadSize)>;
};

template <typename C>
struct Storage {
  typename C::QueryTile query[C::kQueryStages];
  typename C::KeyTile key[C::kStages];
  typename C::ValueTile value[C::kStages];
  char staging[kConsumerWarps][kStoreStagingBytes];
  StepQueue::TileBits bits[C::kStagesBits ? StepQueue::kDepth : 1];
  Ring<C::kQueryStages> query_ring;
  Ring<C::kStages> key_ring, value_ring;
  Barrier values_landed;  // for the producer alone
  StepQueue steps;

  JSA_DEVICE void init() {
    query_ring.init(kConsumerWarps);
    key_ring.init(kConsumerWarps);
    value_ring.init(kConsumerWarps);
    values_landed.init(1);
    steps.init(/*producers=*/3);
  }
};

template <typename C>
JSA_DEVICE void produce_queries(const AttentionParams& p, Operand<C::kMayReorder> query,
                                Storage<C>& shared) {
  Cursor<C::kQueryStages> cursor;
  shared.steps.for_each([&](const PostedStep& step) {
    if (!(step.flags & kFirst)) return;
    const TileOrigin origin{step.batch, step.own_start, step.head};
    if (C::kQueryStages == 1) query.template prefetch<typename C::QueryTile>(origin);
    query.load_when_free(shared.query[cursor.stage()], origin,
                         shared.query_ring.acquire_later(cursor));
    shared.query_ring.commit(cursor);
  });
}

// Values that key_mask excludes are zeroed: they may hold NaN, which no weight cancels.
template <typename C>
JSA_DEVICE void produce_values(const AttentionParams& p, Operand<C::kMayReorder> value,
                               Storage<C>& shared) {
  using Tile = typename C::ValueTile;
  Cursor<C::kStages> cursor;
  constexpr int kHeld = Tile::kSlabs * Tile::kSlabColumns;
  uint32_t cleared = 0;
  shared.steps.for_each([&](const PostedStep& step) {
    const bool excludes = C::kMayMask && (step.flags & kExcludes);
    Tile& tile = shared.value[cursor.stage()];
    const TileOrigin origin{step.batch, step.start, p.key_head(step.head)};
    value.load_when_free(tile, origin, [&]() -> Barrier& {
      Barrier& loaded = shared.value_ring.acquire(cursor);
      return excludes ? shared.values_landed : loaded;
    });
    if (excludes) {
      __syncwarp();
      if (elect_one()) shared.values_landed.arrive();
      // A lane has a byte of the mask, and every other vector of those eight rows.
      const auto* const kept =
          reinterpret_cast<const uint8_t*>(key_mask_bits(p.masking, step.batch));
      const int first = lane() / 2 * 8;
      uint32_t rows = first < Tile::kRows ? ~kept[(step.start + first) / 8] & 0xFF : 0;
      shared.values_landed.wait(cleared++ % 2);
      for (; rows; rows &= rows - 1) {
        JSA_UNROLL
        for (int column = 0; column < kHeld; column += 16) {
          // Each lane starts at a different 16-byte vector, to avoid bank conflicts.
          const int offset = Tile::offset(first + __ffs(rows) - 1, (column + 8 * lane()) % kHeld);
          *reinterpret_cast<uint4*>(tile.bytes + offset) = {};
        }
      }
      fence_async_proxy();
    }
    shared.value_ring.commit(cursor);
  });
}

template <typename C>
class Consumer {
  using T = typename C::T;
  using Target = FragmentTarget<T, C::ValueTile::kColumns / 2, C::kMayReorder>;

  // The warp's queries.
  struct OwnRows {
    int batch, head;
    RowTokens<C::kMayReorder> tokens;
  };

 public:
  JSA_DEVICE Consumer(const AttentionParams& p, const Tables& tables, Storage<C>& shared,
                      int consumer_warp)
      : p_(p), tables_(tables), shared_(shared), warp_(consumer_warp), scale_(p.scale) {}

  JSA_DEVICE void run() {
    if (group() == 1) pass_turn(group());
    clear(out_);
    // Every block has at least one step.
    uint32_t flags = shared_.steps.wait(step_cursor_);
    start_table_loads();
    if constexpr (Program::kIsLong) {
      // One copy of the step. Its first P V has weights of 0, and its result is not stored.
      memset(weights_, 0, sizeof(weights_));
      for (bool follows = false; !(flags & kEnd); follows = true)
        flags = step<Kind::kAny>(flags, follows);
    } else {
      flags = step<Kind::kOpening>(flags, /*follows=*/false);
      while (!(flags & kEnd)) {
        while (flags == 0) flags = step<Kind::kSteady>(0);
        constexpr uint32_t kMayHave = (C::kIsSmall ? kLast : 0) | (C::kMayMask ? kExcludes : 0);
        while (kOnlyDrops && (flags & ~kMayHave) == kPartial)
          flags = step<Kind::kSteady>(kPartial | (flags & kMayHave));
        if (flags && !(flags & kEnd)) flags = step<Kind::kAny>(flags);
      }
    }
    shared_.value_ring.wait(value_cursor_);
    start_add_a_b<T>(out_, weights_, values());
    finish_values();
    const RowTotals<T> totals = finish();
    target(rows_).merge(out_, totals.inverse, shared_.staging[warp_], totals.earlier_factor);
  }

 private:
  // A warp scheduler has only two consumer warps, so every test and branch costs time. Steps with
  // no flags, or only bit masks, run kSteady copies of the code with constant flags. kOpening is
  // the block's first step, which has no earlier P V to start.
  enum class Kind { kOpening, kSteady, kAny };

  // Returns the next step's flags. `follows` says that the block has made a step before.
  template <Kind kKind>
  JSA_DEVICE uint32_t step(uint32_t flags, bool follows = true) {
    constexpr bool kAfterAnother = kKind != Kind::kOpening;
    constexpr bool kInSlices = kKind == Kind::kSteady && C::kSlicesValues;
    if (!C::kMayMask) flags &= ~(kMasked | kExcludes);
    const PostedStep& step = shared_.steps[step_cursor_];
    if (flags & kFirst) shared_.query_ring.wait(query_cursor_);
    shared_.key_ring.wait(key_cursor_);

    float scores[C::kStepKeys / 2];
    take_turn(group());
    start_a_bt<T>(scores, shared_.query[query_cursor_.stage()], 64 * group(),
                  shared_.key[key_cursor_.stage()]);
    if (kAfterAnother) shared_.value_ring.wait(value_cursor_);
    if (kAfterAnother && !kInSlices) start_add_a_b<T>(out_, weights_, values());
    if (!kInSlices) pass_turn(group());

    const Origin at = origin(step);
    KeptEntries<C::kStepKeys> kept;
    load_kept<Axis::kQuery>(
        kept, p_, step, flags, at,
        C::kStagesBits ? shared_.bits[step_cursor_.stage()] : step.mask.plan_bits);
    const StepScores<T, Axis::kQuery, C::kStepKeys> program(
        {p_, tables_, step.scores(p_, tables_), at});
    if (flags & kMasked) program.narrow(kept);
    const OwnRows finished_rows = rows_;
    RowTotals<T> finished;
    typename Target::Rows earlier_out = {};
    if (flags & kFirst) {
      if (follows) finished = finish();
      if (follows && C::kLoadsEarly) target(rows_).load(earlier_out);
      softmax_ = OnlineSoftmax<T>(step.sink);
      rows_ = {at.batch, at.head, {p_.out, at.batch, at.own}};
    }
    shared_.steps.pop(step_cursor_);
    const uint32_t next_flags = shared_.steps.wait(step_cursor_);
    staged_.rearrange(shared_.staging[warp_]);

    wait_for_products<kAfterAnother && !kInSlices ? 1 : 0>();
    fence_registers(scores);
    shared_.key_ring.release(key_cursor_);
    if (flags & kLast) shared_.query_ring.release(query_cursor_);
    const float unit = Program::kIsCompiled ? program.to_logits(scores, staged_) : scale_;
    if (flags & kPartial) kept.drop_others(scores);
    float correction[2];
    uint32_t weights[C::kStepKeys / 4];
    const auto emit = [&](int i, float a, float b) { weights[i / 2] = pack_pair<T>(a, b); };
    bool rescale;
    if constexpr (kInSlices) {
      using Values = typename C::ValueTile;
      const SlicedProduct<T, Values::kColumns / 2, Values> product(out_, weights_, values());
      rescale = softmax_.absorb(scores, unit, false, correction, emit, [&](int i) {
        // Late enough that the two warpgroups' exponentials do not overlap. Found by measuring.
        if (i == 40) pass_turn(group());
        if (i % 8 == 0) product.start_slice(2 * i);
      });
    } else {
      rescale = softmax_.absorb(scores, unit, flags & kFirst, correction, emit);
    }
    program.drop_out(weights);
    fence_registers(weights);
    start_table_loads();  // for the next step
    if (C::kLoadsEarly && (flags & kLast)) earlier_ = load_earlier();

    if (kAfterAnother) finish_values(follows);
    // Adding a zero that ptxas cannot see through forces a real copy. Otherwise it would write the
    // weights into registers that P V was still reading, and so serialise all wgmmas.
    const uint32_t zero = next_flags / (2 * kEnd);
    JSA_UNROLL
    for (int i = 0; i < C::kStepKeys / 4; ++i) weights_[i] = weights[i] + zero;
    if (kAfterAnother && (flags & kFirst)) {
      if (follows) {
        target(finished_rows)
            .merge(out_, finished.inverse, shared_.staging[warp_], finished.earlier_factor,
                   C::kLoadsEarly ? &earlier_out : nullptr);
      }
      clear(out_);
    } else if (kAfterAnother && rescale) {
      scale_rows(out_, correction);
    }
    return next_flags;
  }

  JSA_DEVICE void start_table_loads() {
    staged_.start_loads(p_, tables_, shared_.steps[step_cursor_], 16 * warp_);
  }

  JSA_DEVICE Origin origin(const PostedStep& step) const {
    return {step.batch, step.head, step.own_start + 16 * warp_, step.start};
  }

  JSA_DEVICE const typename C::ValueTile& values() const {
    return shared_.value[value_cursor_.stage()];
  }

  JSA_DEVICE void finish_values(bool releases = true) {
    wait_for_products<0>();
    fence_registers(out_);
    fence_registers(weights_);
    if (releases) shared_.value_ring.release(value_cursor_);
  }

  JSA_DEVICE Statistics<float> load_earlier() const {
    return Statistics<float>::earlier(p_, rows_.batch, rows_.tokens.own(p_.out), rows_.head);
  }

  // Ends the item's softmax, and stores its statistics.
  JSA_DEVICE RowTotals<T> finish() const {
    RowTotals<T> totals = softmax_.totals(boost_of<float>(p_));
    if (C::kMayReorder && p_.accumulates) totals.join(C::kLoadsEarly ? earlier_ : load_earlier());
    totals.store_statistics(p_, rows_.batch, rows_.tokens.own(p_.out), rows_.head);
    return totals;
  }

  JSA_DEVICE Target target(const OwnRows& rows) const {
    return {p_.out, rows.tokens, rows.batch, rows.head};
  }

  JSA_DEVICE int group() const { return warp_ / 4; }

  const AttentionParams& p_;
  const Tables& tables_;
  Storage<C>& shared_;
  const int warp_;
  const float scale_;

  StepQueue::State step_cursor_;
  Cursor<C::kQueryStages> query_cursor_;
  Cursor<C::kStages> key_cursor_, value_cursor_;

  OwnRows rows_{};
  Statistics<float> earlier_{};
  OnlineSoftmax<T> softmax_;
  StagedTable<Axis::kQuery, C::kStepKeys> staged_;
  uint32_t weights_[C::kStepKeys / 4];
  float out_[C::ValueTile::kColumns / 2];
};

template <typename C>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ AttentionParams p,
                   const __grid_constant__ TensorMaps maps,
                   const __grid_constant__ Schedule schedule,
                   const __grid_constant__ Workspace workspace,
                   const __grid_constant__ Tables tables) {
  Storage<C>& shared = shared_storage<Storage<C>>();
  take_role<C::kConsumerRegisters>(
      [&] {
        Scheduler<Axis::kQuery, C::kStepKeys>(p, tables, p.by_query, shared.steps,
                                              C::kStagesBits ? shared.bits : nullptr)
            .post_all(schedule, workspace.counter);
      },
      [&](int producer) {
        if (producer == 1) {
          produce_queries(p, {p.query, maps.query}, shared);
        } else if (producer == 2) {
          produce_by_key<C::kMayReorder>(p, {p.key, maps.key}, shared.steps, shared.key,
                                         shared.key_ring, &tables);
        } else {
          produce_values(p, {p.value, maps.value}, shared);
        }
      },
      [&](int consumer_warp) JSA_INLINED { Consumer<C>(p, tables, shared, consumer_warp).run(); });
}

}  // namespace jsa::cuda::hopper::forward_pass

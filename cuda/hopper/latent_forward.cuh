// The forward pass of latent attention (MLA) over gathered keys: the values are the keys' first
// channels, and heads have up to 576.
//
// A 64 x 512 output fills the registers of two warpgroups, so those run only P V. A third runs
// Q K^T and the softmax, a step ahead of them, and a fourth gathers the keys.
#pragma once

#include "cuda/gathered/passes.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace jsa::cuda::gathered::latent {

using namespace hopper;

constexpr int kRows = 64, kGroupThreads = 128;
constexpr int kHeadSize = 576, kValueSize = 512;

namespace forward_pass {

constexpr int kThreads = 4 * kGroupThreads, kStep = 64;

// A step, as the gathering warpgroup passes it to the softmax's, which has no registers for a walk.
class PostedStep {
 public:
  // One warp calls this.
  template <typename AnyStep>
  JSA_DEVICE void write(const AnyStep& step) {
    for_each_field(step, [](auto& posted, const auto& own, bool is_by_lane) {
      if (is_by_lane || lane() == 0) memcpy(&posted, &own, sizeof(own));
    });
  }

  template <typename AnyStep>
  JSA_DEVICE void read(AnyStep& step) {
    for_each_field(step, [](auto& posted, auto& own, bool) { memcpy(&own, &posted, sizeof(own)); });
  }

 private:
  template <typename AnyStep, typename Copy>
  JSA_DEVICE void for_each_field(AnyStep& step, Copy copy) {
    copy(by_lane_[0][lane()], step.tokens, true);
    copy(head_, step.head, false), copy(is_partial_, step.is_partial, false);
    if constexpr (std::is_same_v<const AnyStep, const Step<kStep>>) {
      copy(by_lane_[1][lane()], step.slots, true);
      if (Program::kReadsPlace) copy(by_lane_[2][lane()], step.places, true);
    } else {
      copy(by_lane_[1][lane()], step.addresses, true);
      copy(start_, step.start, false), copy(mask_, step.mask, false);
    }
  }

  int2 by_lane_[3][32];
  TileMask mask_;
  int start_, head_;  // a negative head ends the walk
  bool is_partial_;
};

struct Storage {
  SharedTile<kRows, kHeadSize> query;
  SharedTile<kStep, kHeadSize> key[2];
  // Passed from each softmax thread to the two P V threads that hold the same rows.
  Vector<uint32_t, 4> weights[kStep / 16][kGroupThreads];
  Vector<float, 2> factors[kGroupThreads];  // for the output: each correction, and finally 1 / sum
  bool is_over[kGroupThreads];
  PostedStep steps[2];
  Ring<2> key_ring;
  Ring<1> weight_ring;
};

static_assert(sizeof(Storage) <= 227 * 1024);

// What a Loader needs to know of the kernel.
template <typename T_>
struct Shape {
  using T = T_;
  static constexpr int kStepRows = kStep;
};

template <typename Loader, typename Rows, typename AnyWalk>
JSA_DEVICE void gather_keys(const typename Loader::Params& p, const Rows& owned, AnyWalk walk,
                            Storage& shared) {
  start_copy_of_owned<kGroupThreads>(shared.query, p.query, owned);
  const auto keys = Loader(p, owned.batch).keys;
  const int key_head = p.key_head(owned.first_head);
  Cursor<2> cursor;
  // The queries arrive with the first keys.
  for (bool more = true; more; shared.key_ring.commit_each(cursor)) {
    typename Loader::Step step{};
    if (!(more = walk.next(step))) step.head = -1;
    const StepCopy<kGroupThreads, kStep> copy(Loader::addresses(step));
    Barrier& loaded = shared.key_ring.acquire(cursor);
    if (more) copy.start(shared.key[cursor.stage()], keys, key_head);
    if (warp() % 4 == 0) shared.steps[cursor.stage()].write(step);
    if (more && keys.has_8_bits()) {
      wait_for_own_copies();
      keys.template finish<kGroupThreads>(shared.key[cursor.stage()]);
    }
    loaded.expect_copies();
  }
  wait_for_own_copies();
}

template <typename T, typename Loader, typename Rows, typename AnyWalk>
JSA_DEVICE void make_weights(const typename Loader::Params& p, const Tables& tables,
                             const Rows& owned, AnyWalk walk, Storage& shared) {
  const int first_row = 16 * warp();
  OnlineSoftmax<T> softmax = softmax_of<T>(p, owned, first_row);
  const OwnRows<> rows(p, tables, owned, first_row);
  typename Loader::Scales scales(p, owned.batch, p.key_head(owned.first_head));
  Cursor<2> key_cursor;
  Cursor<1> weight_cursor;
  const auto pass_on = [&](const uint32_t* weights, const float (&factors)[2]) {
    shared.weight_ring.acquire(weight_cursor);
    JSA_UNROLL
    for (int i = 0; weights && i < kStep / 16; ++i)
      memcpy(&shared.weights[i][threadIdx.x], weights + 4 * i, 16);
    shared.factors[threadIdx.x] = {{factors[0], factors[1]}};
    shared.is_over[threadIdx.x] = !weights;
    shared.weight_ring.commit_each(weight_cursor);
  };

  JSA_LOOP
  for (bool is_first = true;; is_first = false) {
    typename Loader::Step step{};
    shared.key_ring.wait(key_cursor);
    shared.steps[key_cursor.stage()].read(step);
    if (__any_sync(kAllLanes, step.head < 0)) break;
    float scores[kStep / 2], correction[2];
    fence_async_proxy();
    start_a_bt<T>(scores, shared.query, 0, shared.key[key_cursor.stage()]);
    key_cursor.advance();
    scales.load(step);
    KeptEntries<kStep> kept = walk.kept(step, first_row);
    wait_for_products<0>();
    fence_registers(scores);
    scales.multiply_products(scores);
    uint32_t weights[kStep / 4];
    const GatheredScores<T, Pass::kForward, kStep> program({tables, rows, step});
    if (!weigh(program, softmax, scores, kept, step.is_partial, is_first, weights, correction))
      correction[0] = correction[1] = 1;
    const float change = scales.raise_unit();
    scales.multiply_weights(weights);
    pass_on(weights, {correction[0] * change, correction[1] * change});
  }
  const RowTotals<T> totals = softmax.totals(boost_of<float>(p) * scales.unit());
  pass_on(nullptr, totals.inverse);
  store_statistics(p, totals, owned, first_row);
}

template <typename T, typename Rows>
JSA_DEVICE void add_values(const Problem& p, const Rows& owned, Storage& shared, int half) {
  const int thread = threadIdx.x % kGroupThreads, first_column = half * kValueSize / 2;
  float out[kValueSize / 4] = {};
  Cursor<2> key_cursor;
  Cursor<1> weight_cursor;
  Vector<float, 2> factors;
  JSA_LOOP
  while (true) {
    shared.weight_ring.wait(weight_cursor);
    factors = shared.factors[thread];
    if (__any_sync(kAllLanes, shared.is_over[thread])) break;
    uint32_t weights[kStep / 4];
    JSA_UNROLL
    for (int i = 0; i < kStep / 16; ++i) memcpy(weights + 4 * i, &shared.weights[i][thread], 16);
    shared.weight_ring.release_each(weight_cursor);
    if (__any_sync(kAllLanes, factors.value[0] != 1 || factors.value[1] != 1))
      scale_rows(out, factors.value);
    start_add_a_b<T>(out, weights, shared.key[key_cursor.stage()], first_column);
    wait_for_products<0>();
    fence_registers(out);
    fence_registers(weights);
    shared.key_ring.release(key_cursor);
  }
  // Both warpgroups' last products are over, so the keys' memory is free.
  sync_named<2 * kGroupThreads>(1);
  store_owned<T>(out, factors.value, staging(shared.key), owned.state(p).out, owned.results(),
                 warp() % 4 * 16, first_column);
}

// `Work` and `Loader` are as for gathered::forward_kernel.
template <typename T, bool kMasked, typename Work = Schedule<Axis::kQuery>,
          typename Loader = TokenLoader<Shape<T>>>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ typename Loader::Params p,
                   const __grid_constant__ Work schedule, const __grid_constant__ Tables tables) {
  Storage& shared = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    shared.key_ring.init(/*readers=*/8, /*producers=*/kGroupThreads);
    shared.weight_ring.init(2 * kGroupThreads, kGroupThreads);
  }
  __syncthreads();
  const auto owned = schedule.template own<kRows>(p);
  const auto walk = [&] { return schedule.template walk<kStep, kMasked>(p, owned); };
  // Every thread starts with 128 registers. With fewer than 176 for the P V warpgroups, ptxas
  // serialises their wgmmas.
  const int group = warp() / 4;
  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 112;");
    make_weights<T, Loader>(p, tables, owned, walk(), shared);
  } else if (group == 3) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
    gather_keys<Loader>(p, owned, walk(), shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
    add_values<T>(p, owned, shared, group - 1);
  }
}

}  // namespace forward_pass
}  // namespace jsa::cuda::gathered::latent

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

struct Storage {
  SharedTile<kRows, kHeadSize> query;
  SharedTile<kStep, kHeadSize> key[2];
  // Passed from each softmax thread to the two P V threads that hold the same rows.
  Vector<uint32_t, 4> weights[kStep / 16][kGroupThreads];
  Vector<float, 2> factors[kGroupThreads];  // for the output: each correction, and finally 1 / sum
  bool is_over[kGroupThreads];
  Ring<2> key_ring;
  Ring<1> weight_ring;
};

template <bool kMasked>
JSA_DEVICE void gather_keys(const RowParams& p, const Owned& owned, Storage& shared) {
  Walk<Axis::kQuery, kStep, kMasked> walk(p, owned);
  start_copy_of_owned<kGroupThreads>(shared.query, p.query, owned);
  const Source keys(p.key, owned.batch);
  Cursor<2> cursor;
  Step<kStep> step;
  // The queries arrive with the first keys.
  while (walk.next(step)) {
    const StepCopy<kGroupThreads, kStep> copy(step.tokens);
    Barrier& loaded = shared.key_ring.acquire(cursor);
    copy.start(shared.key[cursor.stage()], keys, p.key_head(owned.first_head));
    loaded.expect_copies();
    shared.key_ring.commit(cursor);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <typename T, bool kMasked>
JSA_DEVICE void make_weights(const RowParams& p, const Tables& tables, const Owned& owned,
                             Storage& shared) {
  const int first_row = 16 * warp();
  Walk<Axis::kQuery, kStep, kMasked> walk(p, owned);
  OnlineSoftmax<T> softmax = softmax_of<T>(p, owned, first_row);
  const OwnRows rows(p, tables, owned, first_row);
  Cursor<2> key_cursor;
  Cursor<1> weight_cursor;
  const auto pass_on = [&](const uint32_t* weights, const float (&factors)[2]) {
    Barrier& written = shared.weight_ring.acquire(weight_cursor);
    JSA_UNROLL
    for (int i = 0; weights && i < kStep / 16; ++i)
      memcpy(&shared.weights[i][threadIdx.x], weights + 4 * i, 16);
    shared.factors[threadIdx.x] = {{factors[0], factors[1]}};
    shared.is_over[threadIdx.x] = !weights;
    written.arrive();
    weight_cursor.advance();
  };

  Step<kStep> ahead;
  JSA_LOOP
  for (bool more = walk.next(ahead), is_first = true; more; is_first = false) {
    const Step<kStep> step = ahead;
    KeptEntries<kStep> kept = walk.kept(step, first_row);
    float scores[kStep / 2], correction[2];
    shared.key_ring.wait(key_cursor);
    fence_async_proxy();
    start_a_bt<T>(scores, shared.query, 0, shared.key[key_cursor.stage()]);
    key_cursor.advance();
    more = walk.next(ahead);
    wait_for_products<0>();
    fence_registers(scores);
    uint32_t weights[kStep / 4];
    const GatheredScores<T, Pass::kForward, kStep> program({tables, rows, step});
    if (!weigh(program, softmax, scores, kept, step.is_partial, is_first, weights, correction))
      correction[0] = correction[1] = 1;
    pass_on(weights, correction);
  }
  const RowTotals<T> totals = softmax.totals(boost_of<float>(p));
  pass_on(nullptr, totals.inverse);
  store_statistics(p, totals, owned, first_row);
}

template <typename T>
JSA_DEVICE void add_values(const RowParams& p, const Owned& owned, Storage& shared, int half) {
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
  store_owned<T>(out, factors.value, staging(shared.key), p.out, owned, warp() % 4 * 16,
                 first_column);
}

template <typename T, bool kMasked>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ RowParams p, const Schedule<Axis::kQuery> schedule,
                   const __grid_constant__ Tables tables) {
  Storage& shared = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    shared.key_ring.init(/*readers=*/8, /*producers=*/4);
    shared.weight_ring.init(2 * kGroupThreads, kGroupThreads);
  }
  __syncthreads();
  const Owned owned = schedule.own<kRows>(p);
  // Every thread starts with 128 registers. With fewer than 176 for the P V warpgroups, ptxas
  // serialises their wgmmas.
  const int group = warp() / 4;
  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 112;");
    make_weights<T, kMasked>(p, tables, owned, shared);
  } else if (group == 3) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
    gather_keys<kMasked>(p, owned, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
    add_values<T>(p, owned, shared, group - 1);
  }
}

}  // namespace forward_pass
}  // namespace jsa::cuda::gathered::latent

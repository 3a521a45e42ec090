// The backward pass of latent_forward.cuh, by query. Each of two warpgroups gathers and scores half
// of a step's keys, and owns half of dQ's columns. Shared memory has room for only one step's keys,
// so the next keys arrive while this step's dK and dV are scattered.
#pragma once

#include "cuda/hopper/latent_forward.cuh"
#include "cuda/hopper/roles.cuh"

namespace jsa::cuda::gathered::latent::backward_pass {

// `attention_weights` needs neither d_out nor the score tiles, which leaves room for more keys.
constexpr int kRowsOfGradients = Program::kIgnoresValues ? 1 : kRows;
constexpr int kThreads = 2 * kGroupThreads, kHalfStep = Program::kIgnoresValues ? 64 : 32;
// A warpgroup owns 256 of dQ's first 512 columns, and so many of the remaining ones.
constexpr int kTailColumns = (kHeadSize - kValueSize) / 2;

struct Storage {
  SharedTile<kRows, kHeadSize> query;
  SharedTile<kRowsOfGradients, kValueSize> d_out;
  SharedTile<kHalfStep, kHeadSize> key[2];
  ScoreTiles<kRowsOfGradients, 2 * kHalfStep> score_tiles;
  QueryNumbers<1, kRows> numbers;
};

template <typename T, bool kMasked>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ RowBackwardParams p,
                    const Schedule<Axis::kQuery> schedule, const __grid_constant__ Tables tables) {
  Storage& shared = shared_storage<Storage>();
  const Owned owned = schedule.own<kRows>(p);
  const int group = warp() / 4, first_row = warp() % 4 * 16;
  Walk<Axis::kQuery, kHalfStep, kMasked> walk(p, owned);
  const Source keys(p.key, owned.batch);
  const OwnRows<> rows(p, tables, owned, first_row);
  const float scale = rows.heads[0].scale;

  Step<kHalfStep> ahead;  // this warpgroup's half
  int tokens_ahead[2];
  const auto advance = [&] {
    Step<kHalfStep> first, second;
    if (!walk.next(first)) return false;
    if (!walk.next(second)) {
      second = {{}, {}, {}, first.head, /*is_partial=*/true};
      for (int& token : second.tokens) token = -1;
    }
    tokens_ahead[0] = first.tokens[0], tokens_ahead[1] = second.tokens[0];
    ahead = first;
    if (group) ahead = second;
    return true;
  };
  const auto load_ahead = [&] {
    StepCopy<kGroupThreads, kHalfStep>(ahead.tokens)
        .start(shared.key[group], keys, p.key_head(owned.first_head));
  };
  const auto sync_group = [&] { sync_named<kGroupThreads>(3 + group); };

  start_copy_of_owned<kThreads>(shared.query, p.query, owned);
  if constexpr (!Program::kIgnoresValues)
    start_copy_of_owned<kThreads>(shared.d_out, p.d_out, owned);
  bool more = advance();
  if (more) load_ahead();
  prepare_queries<T, kRows, kThreads, kValueSize>(p, owned, shared.numbers, nullptr);
  wait_for_own_copies();
  __syncthreads();
  const bool any_large =
      any_large_row<Axis::kQuery, kHalfStep / 2>(shared.numbers.shift[0] + first_row);

  float d_query[kValueSize / 4] = {}, d_tail[kTailColumns / 2] = {};
  // With nothing else to keep them apart, both warpgroups would load and then multiply together.
  constexpr bool kTakesTurns = Program::kOnlyMeasures;
  if (kTakesTurns && group == 1) pass_turn(group);
  JSA_LOOP
  while (more) {
    const Step<kHalfStep> step = ahead;
    const int tokens[] = {tokens_ahead[0], tokens_ahead[1]};
    KeptEntries<kHalfStep> kept = walk.kept(step, first_row);
    float weights[kHalfStep / 2], d_scores[kHalfStep / 2] = {};
    if (kTakesTurns) take_turn(group);
    start_a_bt<T>(weights, shared.query, 0, shared.key[group]);
    if (!Program::kIgnoresValues) start_a_bt<T>(d_scores, shared.d_out, 0, shared.key[group]);
    if (kTakesTurns) pass_turn(group);
    more = advance();
    wait_for_products<0>();
    fence_registers(weights);
    fence_registers(d_scores);
    if (Program::kOnlyMeasures && more) sync_group(), load_ahead();
    const GatheredScores<T, Pass::kScatter, kHalfStep> program({tables, rows, step});
    pull_back(p, program, rows, weights, d_scores, kept, step.is_partial,
              shared.numbers.shift[0] + first_row, shared.numbers.delta[0] + first_row,
              any_large ? shared.numbers.large[0] + first_row : nullptr,
              /*adds=*/true);
    if constexpr (Program::kOnlyMeasures) {
      wait_for_own_copies();
      sync_group();
    } else {
      uint32_t packed_weights[kHalfStep / 4], packed[2][kHalfStep / 4];
      pack<T>(packed_weights, weights);
      pack<T>(packed[0], d_scores);
      shared.score_tiles.write(packed_weights, packed[0], first_row, group * kHalfStep);
      __syncthreads();
      JSA_UNROLL
      for (int n = 0; n < kHalfStep / 8; ++n) {
        auto& left = reinterpret_cast<uint32_t (&)[4]>(packed[n / 2][n % 2 * 4]);
        shared.score_tiles.d_scores.load_left(left, first_row, 0, 2 * n);
      }
      JSA_UNROLL
      for (int half = 0; half < 2; ++half) {
        start_add_a_b<T>(d_query, packed[half], shared.key[half], group * kValueSize / 2);
        start_add_a_b<T>(d_tail, packed[half], shared.key[half], kValueSize + group * kTailColumns);
      }
      wait_for_products<0>();
      fence_registers(d_query), fence_registers(d_tail), fence_registers(packed[0]),
          fence_registers(packed[1]);
      __syncthreads();
      if (more) load_ahead();
      scatter<T, kThreads / 32>(p, owned, scale, shared.score_tiles, shared.query, shared.d_out,
                                tokens);
      wait_for_own_copies();
      __syncthreads();
    }
  }

  if (Program::kOnlyMeasures) return;
  store_owned<T>(d_query, {scale, scale}, staging(shared), p.d_query, owned, first_row,
                 group * kValueSize / 2);
  store_owned<T>(d_tail, {scale, scale}, staging(shared), p.d_query, owned, first_row,
                 kValueSize + group * kTailColumns);
}

}  // namespace jsa::cuda::gathered::latent::backward_pass

// The backward pass for at most 64 queries and keys, such as a window of an image. One fragment has
// all of a query's keys, so one kernel makes delta and all three gradients, with no scratch memory.
// A block takes one head of a run of examples, and loads each while it works on the one before.
#pragma once

#include "cuda/device/scores.cuh"
#include "cuda/mma/tile.cuh"

namespace jsa::cuda::mma::short_pass {

constexpr int kTokens = 16 * kWarps, kScores = kTokens / 2;

template <typename T_, int kHeadSize_>
struct Config {
  using T = T_;
  static constexpr int kHeadSize = kHeadSize_;
  using Tile = SharedTile<kTokens, kHeadSize>;

  // The keys and values come first: once they are used, they are the epilogue's staging memory.
  struct Stage {
    Tile key, value, query, d_out;
  };

  struct Storage {
    Stage stages[2];
    SharedTile<kTokens, kTokens> weights, d_scores;
    float shift[kTokens], delta[kTokens];
    Statistics<float> statistics[kTokens];
  };
};

struct Runs {
  int examples;     // in each
  bool share_sums;  // a pair's terms of the program's sums go to the same entries in every example
};

// Adds up the terms of a run's examples in registers, so a shared bias takes few atomics.
struct RepeatedPairs : TilePairs<float, Axis::kQuery, kTokens> {
  static constexpr bool kMakesKeys = true, kCarriesSums = true;

  float (*carried)[kScores];
  bool adds_now;

  // Returns whether to add `terms` to sum `n` now. They then include those carried so far.
  JSA_DEVICE bool carry(int n, float (&terms)[kScores]) const {
    JSA_UNROLL
    for (int i = 0; i < kScores; ++i) carried[n][i] += terms[i];
    if (!adds_now) return false;
    memcpy(terms, carried[n], sizeof(terms));
    clear(carried[n]);
    return true;
  }
};

// What was saved for one query.
struct Saved {
  Statistics<float> statistics;
  float d_lse;

  JSA_DEVICE static Saved of(const BackwardParams& p, int batch, int place, int head) {
    const int token = p.out.checked(place);
    return {Statistics<float>::of(p, batch, token, head),
            token < 0 ? 0 : *p.d_lse.row<float>(batch, token, head)};
  }
};

// Turns the warp's `scores` into P after dropout, and `d_scores` from dP into dS. `saved` is for
// the query in row `lane() % 2` of the thread's two.
template <typename C, typename Scores>
JSA_DEVICE void pull_back(const BackwardParams& p, typename C::Storage& shared,
                          const Scores& program, const KeptEntries<kTokens>& kept,
                          const Saved& saved, float (&scores)[kScores],
                          float (&d_scores)[kScores]) {
  using Values = QueryValues<Axis::kQuery, float, kScores>;
  const int first = 16 * warp(), row = first + fragment_row(lane() % 2);
  const auto [row_max, log_sum] = saved.statistics;
  const float shift = Base<typename C::T>::shift(row_max, log_sum);
  if (lane() % 4 < 2)
    shared.shift[row] = shift, shared.statistics[row] = saved.statistics.if_large(shift);
  __syncwarp();
  const auto* const large = __any_sync(kAllLanes, shift == 0) ? shared.statistics + first : nullptr;

  float weights[kScores], dots[2] = {};
  memcpy(weights, scores, sizeof(weights));
  const float unit = program.to_logits(weights);
  program.to_weights(weights, unit, kept, /*partial=*/true, Values(shared.shift + first), large);
  program.drop_out(d_scores);
  JSA_UNROLL
  for (int i = 0; i < kScores; ++i) dots[half_of(i)] += weights[i] * d_scores[i];
  const float upper = sum_over_row(dots[0]), lower = sum_over_row(dots[1]);
  const float delta = (lane() % 2 ? lower : upper) * boost_of<float>(p) - saved.d_lse;
  if (lane() % 4 < 2) shared.delta[row] = log_sum == kLowest<float> ? 0 : delta;
  __syncwarp();

  if constexpr (Program::kIsAdditive) {
    program.to_gradient(p, weights, d_scores, Values(shared.delta + first), /*adds=*/true);
    memcpy(scores, weights, sizeof(weights));
  } else {
    program.pull_back(p, scores, d_scores, kept, /*partial=*/true, shared.shift + first,
                      shared.delta + first, large, /*adds=*/true);
  }
}

// The gradient of the warp's 16 keys or values: pairs.T @ by_query, times `factor`.
template <typename C>
JSA_DEVICE void store_key_gradient(const SharedTile<kTokens, kTokens>& pairs,
                                   const typename C::Tile& by_query, float factor, char* staging,
                                   const Tensor& target, int batch, int head) {
  uint32_t transposed[1][kScores / 2];
  float gradient[1][C::kHeadSize / 2] = {};
  JSA_UNROLL
  for (int row = 0; row < kTokens; row += 16) {
    uint32_t left[4];
    load_matrices</*kTransposed=*/true>(
        left, pairs.address(row + lane() / 16 * 8 + lane() % 8, 2 * warp() + lane() / 8 % 2));
    memcpy(transposed[0] + row / 4, left, sizeof(left));
  }
  add_a_b<typename C::T>(gradient, transposed, by_query);
  store_by_key<typename C::T>(gradient[0], factor, staging, target,
                              RowTokens<false>(target, batch, 16 * warp()), batch, head, 0);
}

template <typename C>
__global__ void __launch_bounds__(kThreads, C::kHeadSize == 32 ? 3 : 2)
    backward_kernel(const __grid_constant__ BackwardParams p, const Runs runs,
                    const __grid_constant__ Tables tables) {
  using T = typename C::T;
  auto& shared = shared_storage<typename C::Storage>();
  const int head = blockIdx.x % p.query.heads, own_row = 16 * warp();
  const int first = blockIdx.x / p.query.heads * runs.examples;
  const int end = lesser(first + runs.examples, p.batch);
  const auto load = [&](int batch) {
    auto& stage = shared.stages[batch % 2];
    start_load(stage.query, p.query, batch, 0, head);
    start_load(stage.key, p.key, batch, 0, p.key_head(head));
    start_load(stage.value, p.value, batch, 0, p.key_head(head));
    start_load(stage.d_out, p.d_out, batch, 0, head);
    return Saved::of(p, batch, own_row + fragment_row(lane() % 2), head);
  };
  float carried[greater(Program::kSums, 1)][kScores] = {};
  Saved ahead = load(first);
  for (int batch = first; batch < end; ++batch) {
    const Origin at{batch, head, own_row, 0};
    const auto of_head = HeadScores<float>::of(p, tables, batch, head);
    const StepScores<T, Axis::kQuery, kTokens, RepeatedPairs> program(
        {{p, tables, of_head, at}, carried, !runs.share_sums || batch + 1 == end});
    int tile;
    TileMask mask;
    const bool is_listed = TileWalk<Axis::kQuery>(p, p.by_query, batch, head, 0).next(tile, mask);
    KeptEntries<kTokens> kept(0, 0);
    if (is_listed) {
      kept.template load<Axis::kQuery>(p.masking, mask, at);
      if (mask.by_pair) program.narrow(kept);
    }
    const Saved saved = ahead;
    wait_for_loads();
    if (batch + 1 < end) ahead = load(batch + 1);

    auto& stage = shared.stages[batch % 2];
    float weights[1][kScores], d_scores[1][kScores], d_query[1][C::kHeadSize / 2] = {};
    a_bt<T>(weights, stage.query, own_row, stage.key);
    a_bt<T>(d_scores, stage.d_out, own_row, stage.value);
    pull_back<C>(p, shared, program, kept, saved, weights[0], d_scores[0]);
    uint32_t packed[1][kScores / 2];
    pack<T>(packed[0], weights[0]);
    store_packed(shared.weights, packed[0], own_row);
    pack<T>(packed[0], d_scores[0]);
    store_packed(shared.d_scores, packed[0], own_row);
    add_a_b<T>(d_query, packed, stage.key);
    __syncthreads();

    const float scale = of_head.scale;
    store_fragment<T, /*kMayReorder=*/false>(d_query[0], {scale, scale}, staging(stage), p.d_query,
                                             batch, own_row, head);
    store_key_gradient<C>(shared.weights, stage.d_out, boost_of<float>(p), staging(stage),
                          p.d_value, batch, head);
    store_key_gradient<C>(shared.d_scores, stage.query, scale, staging(stage), p.d_key, batch,
                          head);
  }
}

}  // namespace jsa::cuda::mma::short_pass

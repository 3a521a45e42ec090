// The gathering kernels' backward pass: two kernels, by query and by key, with no atomics; or for
// narrow blocks one, by query, which scatters the keys' gradients. passes.cuh describes an Mma.
#pragma once

#include "cuda/gathered/copies.cuh"
#include "cuda/gathered/entries.cuh"
#include "cuda/gathered/pairs.cuh"
#include "cuda/gathered/scatter.cuh"

namespace jsa::cuda::gathered {

template <int kStages, int kRows>
struct QueryNumbers {
  float shift[kStages][kRows], delta[kStages][kRows];
  Statistics<float> large[kStages][kRows];
};

template <typename Mma>
struct BackwardStorage {
  typename Mma::template Tile<Mma::kRows> owned[2];
  typename Mma::template Tile<Mma::kStepRows> streamed[2][2];  // by stage, then by tensor
  QueryNumbers<2, greater(Mma::kRows, Mma::kStepRows)> numbers;
};

// The gathering kernels' layout of `totals`: for each head, all shifts, all deltas, and then all
// statistics as `shift_large_rows` takes them.
JSA_DEVICE float* shifts_of(const RowBackwardParams& p, int batch, int head) {
  return p.totals.result_row<float>(batch, 0, 0) + int64_t{head} * 4 * p.query.tokens;
}

JSA_DEVICE Statistics<float>* large_rows_of(const RowBackwardParams& p, float* shifts) {
  return reinterpret_cast<Statistics<float>*>(shifts) + p.query.tokens;
}

// Finds each owned query's shift and delta. If `any_large` is not null, it also saves them in
// `totals` for later kernels.
template <typename T, int kRows, int kThreads, int kValueSize, typename Shared>
JSA_DEVICE void prepare_queries(const RowBackwardParams& p, const Owned& owned, Shared& shared,
                                int* any_large) {
  using Octet = Vector<T, 8>;
  JSA_UNROLL
  for (int down = 0; down < kRows; down += kThreads / 4) {
    const int row = down + threadIdx.x / 4, token = owned.token(row), head = owned.head(row);
    float row_max = 0, log_sum = kLowest<float>, dot = 0;
    if (token >= 0) {
      row_max = *p.row_max.row<float>(owned.batch, token, head);
      log_sum = *p.log_sum.row<float>(owned.batch, token, head);
      if (threadIdx.x % 4 == 0) dot = -*p.d_lse.row<float>(owned.batch, token, head);
      const auto* out = reinterpret_cast<const Octet*>(p.out.row<T>(owned.batch, token, head));
      const auto* d_out = reinterpret_cast<const Octet*>(p.d_out.row<T>(owned.batch, token, head));
      JSA_UNROLL
      for (int first = 0; !Program::kIgnoresValues && first < kValueSize / 8; first += 4) {
        const int i = first + threadIdx.x % 4;
        const bool inside = i < p.out.width / 8;
        const Octet a = out[inside ? i : 0], b = d_out[inside ? i : 0];
        JSA_UNROLL
        for (int e = 0; e < 8; ++e) dot += inside ? float(a.value[e]) * float(b.value[e]) : 0;
      }
    }
    dot += __shfl_xor_sync(kAllLanes, dot, 1);
    dot += __shfl_xor_sync(kAllLanes, dot, 2);
    if (threadIdx.x % 4 != 0) continue;
    const float shift = shared.shift[0][row] = Base<T>::shift(row_max, log_sum);
    const float delta = shared.delta[0][row] = log_sum == kLowest<float> ? 0 : dot;
    const auto large = shared.large[0][row] = Statistics<float>{row_max, log_sum}.if_large(shift);
    if (token < 0 || !any_large) continue;
    if (p.keys_on_rows) {
      *reinterpret_cast<float4*>(p.totals.result_row<float>(owned.batch, token, head)) = {
          row_max, log_sum, dot, 0};
    } else {
      float* const shifts = shifts_of(p, owned.batch, head);
      shifts[token] = shift, shifts[p.query.tokens + token] = delta;
      large_rows_of(p, shifts)[token] = large;
      if (shift == 0) *any_large = 1;
    }
  }
}

// By entry, a query is in many thread blocks, so these are read from `totals`: see prepare_entries.
template <typename T, int kRows, int kThreads, int kValueSize, typename Shared>
JSA_DEVICE void prepare_queries(const RowBackwardParams& p, const OwnedEntries& owned,
                                Shared& shared, int*) {
  if (const int row = threadIdx.x; row < kRows) {
    const int token = owned.token(row);
    float* const shifts = shifts_of(p, owned.batch, owned.head(row));
    shared.shift[0][row] = token < 0 ? INFINITY : shifts[token];
    shared.delta[0][row] = token < 0 ? 0 : shifts[p.query.tokens + token];
    shared.large[0][row] = token < 0 ? Statistics<float>{} : large_rows_of(p, shifts)[token];
  }
}

// Two gradients of 256 columns do not fit in registers: each half gets its own block.
template <typename Mma, Axis kOwn>
constexpr int kGradientColumns = kOwn == Axis::kKey ? lesser(Mma::kHeadSize, 128) : Mma::kHeadSize;

// A block that has a chunk of a long list saves its sums; the block with the list's start adds
// them.
template <typename Mma, int kFragments, int kSize>
JSA_DEVICE void exchange_chunks(const RowBackwardParams& p, const Schedule<Axis::kKey>& schedule,
                                const Owned& owned, float (&d_key)[kFragments][kSize],
                                float (&d_value)[kFragments][kSize]) {
  constexpr int kCount = kFragments * kSize;
  schedule.for_each_chunk(p, owned, [&](float* sums) {
    float2* const own =
        reinterpret_cast<float2*>(sums) + blockIdx.y * kCount * Mma::kThreads + threadIdx.x;
    JSA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      float &key = d_key[i / kSize][i % kSize], &value = d_value[i / kSize][i % kSize];
      float2& saved = own[i * Mma::kThreads];
      if (owned.chunk >= 0) {
        saved = {key, value};
      } else {
        const float2 both = saved;
        key += both.x, value += both.y;
      }
    }
  });
}

template <typename Mma, Pass kPass, bool kMasked, typename Work = Schedule<axis_of(kPass)>>
__global__ void __launch_bounds__(Mma::kThreads, Mma::blocks(kPass))
    backward_kernel(const __grid_constant__ RowBackwardParams p,
                    const __grid_constant__ Work schedule, int* any_large_in_call,
                    const __grid_constant__ Tables tables) {
  constexpr Axis kOwn = axis_of(kPass);
  using T = typename Mma::T;
  constexpr bool kOwnsKeys = kOwn == Axis::kKey;
  constexpr int kFragments = Mma::kFragments, kStep = Mma::kStepRows;
  constexpr int kColumns = kGradientColumns<Mma, kOwn>;
  using Values = QueryValues<kOwn, float, kStep / 2>;
  auto& shared = shared_storage<BackwardStorage<Mma>>();
  const auto owned = schedule.template own<Mma::kRows>(p);
  if constexpr (kOwnsKeys) {
    if (owned.num_listed == 0) return;
  }
  auto walk = schedule.template walk<kStep, kMasked>(p, owned);
  start_copy_of_owned<Mma::kThreads>(shared.owned[0], kOwnsKeys ? p.key : p.query, owned);
  start_copy_of_owned<Mma::kThreads>(shared.owned[1], kOwnsKeys ? p.value : p.d_out, owned);
  const Source sources[] = {{kOwnsKeys ? p.query : p.key, owned.batch},
                            {kOwnsKeys ? p.d_out : p.value, owned.batch}};
  const int first_row = 16 * kFragments * warp(), key_head = p.key_head(owned.first_head);
  const int first_column = kColumns < Mma::kHeadSize ? kColumns * blockIdx.y : 0;
  OwnRows<> rows[kFragments];
  JSA_UNROLL
  for (int f = 0; f < kFragments; ++f)
    rows[f] = OwnRows<>(p, tables, owned, first_row + 16 * f, kOwn);
  const float scale = rows[0].heads[0].scale, boost = boost_of<float>(p);

  float gradient[kFragments][kColumns / 2] = {}, d_value[kFragments][kColumns / 2] = {};
  bool any_large = kOwnsKeys && *any_large_in_call;
  Step<kStep> ahead;
  bool more = walk.next(ahead);
  const auto load_ahead = [&](int stage) {
    const StepCopy<Mma::kThreads, kStep> copy(ahead.tokens);
    JSA_UNROLL
    for (int i = 0; i < 2; ++i)
      copy.start(shared.streamed[stage][i], sources[i], kOwnsKeys ? ahead.head : key_head);
    if (!kOwnsKeys || threadIdx.x >= kStep) return;
    const int token =
        greater(threadIdx.x < 32 ? +ahead.tokens[0] : +ahead.tokens[kStep / 32 - 1], 0);
    float* const shifts = shifts_of(p, owned.batch, ahead.head);
    start_copy_of_one(shared.numbers.shift[stage][threadIdx.x], shifts + token);
    start_copy_of_one(shared.numbers.delta[stage][threadIdx.x], shifts + token + p.query.tokens);
    if (any_large)
      start_copy_of_one(shared.numbers.large[stage][threadIdx.x], large_rows_of(p, shifts) + token);
  };
  if (more) load_ahead(0);
  commit_copies();
  if (!kOwnsKeys)
    prepare_queries<T, Mma::kRows, Mma::kThreads, Mma::kHeadSize>(
        p, owned, shared.numbers, kPass == Pass::kByQuery ? any_large_in_call : nullptr);
  wait_for_copies<Mma, 0>();
  using Left = typename Mma::template Left</*kOfAll=*/2>;
  Left of_scores(shared.owned[0], first_row), of_d_weights(shared.owned[1], first_row);
  JSA_UNROLL
  for (int f = 0; !kOwnsKeys && f < kFragments; ++f)
    any_large |= any_large_row<kOwn, kStep / 2>(shared.numbers.shift[0] + first_row + 16 * f);
  JSA_LOOP
  for (int stage = 0; more; stage ^= 1) {
    const Step<kStep> step = ahead;
    KeptEntries<kStep> kept[kFragments];
    JSA_UNROLL
    for (int f = 0; f < kFragments; ++f) kept[f] = walk.kept(step, first_row + 16 * f);
    const auto& streamed = shared.streamed[stage];
    const auto of_queries = [&](const auto& of_stage, int f) {
      return kOwnsKeys ? of_stage[stage] : of_stage[0] + first_row + 16 * f;
    };
    float weights[kFragments][kStep / 2], d_scores[kFragments][kStep / 2];
    Mma::overlap(
        [&] {
          of_scores.start_times_transposed(weights, streamed[0]);
          if (!Program::kIgnoresValues) of_d_weights.start_times_transposed(d_scores, streamed[1]);
        },
        [&] {
          if ((more = walk.next(ahead))) load_ahead(stage ^ 1);
          commit_copies();
        });
    Mma::template wait<!Program::kIgnoresValues>(weights);
    JSA_UNROLL
    for (int f = 0; !Program::kIsCompiled && f < kFragments; ++f) {
      if (__builtin_expect(step.is_partial | any_large, false)) {
        kept[f].drop_others(weights[f]);
        if (any_large)
          shift_large_rows<T, kOwn>(weights[f], scale, of_queries(shared.numbers.large, f), 0);
      }
      recompute_weights<T>(weights[f], scale, Values(of_queries(shared.numbers.shift, f)));
    }
    if (!Program::kIgnoresValues) Mma::template wait<0>(d_scores);
    uint32_t packed_weights[kFragments][kStep / 4], packed_d_scores[kFragments][kStep / 4];
    JSA_UNROLL
    for (int f = 0; f < kFragments; ++f) {
      if constexpr (Program::kIsCompiled) {
        const auto head = HeadScores<float>::of(p, tables, owned.batch, step.head);
        const GatheredScores<T, kPass, kStep> program(
            {tables, kOwnsKeys ? rows[f].with_head(head) : rows[f], step});
        pull_back(p, program, rows[f], weights[f], d_scores[f], kept[f], step.is_partial,
                  of_queries(shared.numbers.shift, f), of_queries(shared.numbers.delta, f),
                  any_large ? of_queries(shared.numbers.large, f) : nullptr, first_column == 0);
      } else {
        pull_back_softmax(d_scores[f], weights[f], Values(of_queries(shared.numbers.delta, f)));
      }
      pack<T>(packed_d_scores[f], d_scores[f]);
      pack<T>(packed_weights[f], weights[f]);
    }
    if (kOwnsKeys) Mma::start_add(d_value, packed_weights, streamed[1], first_column);
    if (!Program::kOnlyMeasures)
      Mma::start_add(gradient, packed_d_scores, streamed[0], first_column);
    Mma::template wait<0>(gradient, packed_d_scores);
    if (kOwnsKeys) Mma::template wait<0>(d_value, packed_weights);
    if constexpr (kPass == Pass::kScatter) {
      // The step's keys and values are no longer needed, so their shared memory is reused.
      auto& score_tiles = reinterpret_cast<ScoreTiles<Mma::kRows, kStep>&>(shared.streamed[stage]);
      static_assert(sizeof(score_tiles) <= sizeof(streamed));
      __syncthreads();
      JSA_UNROLL
      for (int f = 0; f < kFragments; ++f)
        score_tiles.write(packed_weights[f], packed_d_scores[f], first_row + 16 * f);
      __syncthreads();
      scatter<T, Mma::kThreads / 32>(p, owned, scale, score_tiles, shared.owned[0], shared.owned[1],
                                     step.tokens);
    }
    wait_for_copies<Mma, 0>();
  }

  if (Program::kOnlyMeasures) return;
  if constexpr (kOwnsKeys) {
    exchange_chunks<Mma>(p, schedule, owned, gradient, d_value);
    if (owned.chunk >= 0) return;
  }
  const uint32_t* const key_mask =
      kOwnsKeys && kMasked ? key_mask_bits(p.masking, owned.batch) : nullptr;
  JSA_UNROLL
  for (int f = 0; f < kFragments; ++f) {
    store_owned<T>(gradient[f], {scale, scale}, staging(shared), kOwnsKeys ? p.d_key : p.d_query,
                   owned.results(), first_row + 16 * f, first_column, key_mask);
    if (!kOwnsKeys) continue;
    store_owned<T>(d_value[f], {boost, boost}, staging(shared), p.d_value, owned,
                   first_row + 16 * f, first_column, key_mask);
  }
}

}  // namespace jsa::cuda::gathered

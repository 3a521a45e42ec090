// The gathering kernels' forward pass. passes.cuh describes an Mma.
#pragma once

#include "cuda/gathered/copies.cuh"
#include "cuda/gathered/entries.cuh"
#include "cuda/gathered/pairs.cuh"

namespace jsa::cuda::gathered {

template <typename Mma>
struct ForwardStorage {
  using QueryTile = typename Mma::template Tile<Mma::kRows>;
  static constexpr bool kHoldsQuery = Mma::holds(1);

  // The query tile lies after `value`. If it moves on to registers, it aliases value[1] instead.
  static constexpr int bytes() {
    return sizeof(ForwardStorage) + (kHoldsQuery ? 0 : sizeof(QueryTile));
  }

  JSA_DEVICE QueryTile& query() {
    static_assert(!kHoldsQuery || sizeof(QueryTile) <= sizeof(value[1]));
    return *reinterpret_cast<QueryTile*>(value + (kHoldsQuery ? 1 : 2));
  }

  typename Mma::template Tile<Mma::kStepRows> key[Mma::kKeyStages], value[2];
};

// Only pages have scales: see PageScales.
struct NoScales {
  JSA_DEVICE NoScales(const Problem&, int, int) {}

  template <typename Step>
  JSA_DEVICE void load(const Step&) {}
  JSA_DEVICE float unit() const { return 1; }
  // Returns the factor for the output so far.
  JSA_DEVICE float raise_unit() { return 1; }
  JSA_DEVICE void multiply_products(float*) const {}
  JSA_DEVICE void multiply_weights(uint32_t*) const {}
};

// Loads keys and values that lie at their own tokens. PageLoader, in pages.cuh, is the other kind.
template <typename Mma>
struct TokenLoader {
  using Params = RowParams;
  using Step = gathered::Step<Mma::kStepRows>;
  using Scales = NoScales;

  JSA_DEVICE TokenLoader(const RowParams& p, int batch)
      : keys(p.key, batch), values(p.value, batch) {}

  JSA_DEVICE static const auto& addresses(const Step& step) { return step.tokens; }

  const Source keys, values;
};

// `Work` is a Schedule, an EntrySchedule or a SplitSchedule.
template <typename Mma, bool kMasked, typename Work = Schedule<Axis::kQuery>,
          typename Loader = TokenLoader<Mma>>
__global__ void __launch_bounds__(Mma::kThreads, Mma::blocks(Pass::kForward))
    forward_kernel(const __grid_constant__ typename Loader::Params p,
                   const __grid_constant__ Work schedule, const __grid_constant__ Tables tables) {
  using T = typename Mma::T;
  constexpr int kFragments = Mma::kFragments, kStep = Mma::kStepRows;
  auto& shared = shared_storage<ForwardStorage<Mma>>();
  const auto owned = schedule.template own<Mma::kRows>(p);
  auto walk = schedule.template walk<kStep, kMasked>(p, owned);
  start_copy_of_owned<Mma::kThreads>(shared.query(), p.query, owned);
  const int first_row = 16 * kFragments * warp(), key_head = p.key_head(owned.first_head);
  const Loader loader(p, owned.batch);
  typename Loader::Scales scales(p, owned.batch, key_head);

  OnlineSoftmax<T> softmax[kFragments];
  OwnRows<> rows[kFragments];
  JSA_UNROLL
  for (int f = 0; f < kFragments; ++f) {
    softmax[f] = softmax_of<T>(p, owned, first_row + 16 * f);
    rows[f] = OwnRows<>(p, tables, owned, first_row + 16 * f);
  }
  float out[kFragments][Mma::kHeadSize / 2] = {};
  typename Loader::Step ahead{};
  bool more = walk.next(ahead);
  const auto load_ahead = [&](int stage) {
    const StepCopy<Mma::kThreads, kStep> copy(loader.addresses(ahead));
    if (more) copy.start(shared.key[stage % Mma::kKeyStages], loader.keys, key_head);
    commit_copies();
    if (more) copy.start(shared.value[stage], loader.values, key_head);
    commit_copies();
  };
  // With one stage of keys, the next keys can load only once the scores are done, and the values'
  // copies lag behind.
  constexpr bool kLoadsEarly = Mma::kKeyStages == 2;
  const auto wait_for_ahead = [&](int stage) {
    wait_for_copies<Mma, kLoadsEarly ? 0 : 1>([&] {
      if (more) loader.keys.template finish<Mma::kThreads>(shared.key[stage % Mma::kKeyStages]);
      if (more && kLoadsEarly) loader.values.template finish<Mma::kThreads>(shared.value[stage]);
    });
  };
  load_ahead(0);
  wait_for_ahead(0);
  typename Mma::template Left</*kOfAll=*/1> query(shared.query(), first_row);
  if (shared.kHoldsQuery) __syncthreads();
  JSA_LOOP
  for (int count = 0; more; ++count) {
    float scores[kFragments][kStep / 2];
    uint32_t weights[kFragments][kStep / 4];
    const auto step = ahead;
    scales.load(step);
    KeptEntries<kStep> kept[kFragments];
    JSA_UNROLL
    for (int f = 0; f < kFragments; ++f) kept[f] = walk.kept(step, first_row + 16 * f);
    Mma::overlap([&] { query.start_times_transposed(scores, shared.key[count % Mma::kKeyStages]); },
                 [&] {
                   more = walk.next(ahead);
                   if (kLoadsEarly) load_ahead(~count & 1);
                 });
    Mma::template wait<0>(scores);
    if (!kLoadsEarly) {
      wait_for_copies<Mma, 0>(
          [&] { loader.values.template finish<Mma::kThreads>(shared.value[count & 1]); });
      load_ahead(~count & 1);
    }
    const float change = scales.raise_unit();
    JSA_UNROLL
    for (int f = 0; f < kFragments; ++f) {
      const GatheredScores<T, Pass::kForward, kStep> program({tables, rows[f], step});
      float correction[2];
      scales.multiply_products(scores[f]);
      if (weigh(program, softmax[f], scores[f], kept[f], step.is_partial, count == 0, weights[f],
                correction))
        scale_rows(out[f], correction);
      if (change != 1) scale_rows(out[f], {change, change});
      scales.multiply_weights(weights[f]);
    }
    Mma::start_add(out, weights, shared.value[count & 1], 0);
    if (!kLoadsEarly) wait_for_ahead(~count & 1);
    Mma::template wait<0>(out, weights);
    if (kLoadsEarly) wait_for_ahead(~count & 1);
  }
  __syncthreads();

  JSA_UNROLL
  for (int f = 0; f < kFragments; ++f) {
    const RowTotals<T> totals = softmax[f].totals(boost_of<float>(p) * scales.unit());
    store_owned<T>(out[f], totals.inverse, staging(shared), owned.state(p).out, owned.results(),
                   first_row + 16 * f);
    store_statistics(p, totals, owned, first_row + 16 * f);
  }
}

}  // namespace jsa::cuda::gathered

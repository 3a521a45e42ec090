// The forward pass for float32, float64 and heads above 256. engine.cuh describes an Engine.
#pragma once

#include "cuda/general/engine.cuh"

namespace jsa::cuda::general {

struct Forward {
  using Params = AttentionParams;
  static constexpr Axis kOwn = Axis::kQuery;
  static constexpr int kOwned = 1, kScored = 1, kSummed = 1, kResults = 1, kFragments = 2;

  JSA_DEVICE static const Tensor& owned(const Params& p, int) { return p.query; }
  JSA_DEVICE static const Tensor& streamed(const Params& p, int i) { return i ? p.value : p.key; }
};

// Turns a step's products into its weights, and rescales `out` if the rows' maximum has moved.
template <typename T, typename Scores, typename Real, int kSize, int kOutSize>
JSA_DEVICE void weigh(OnlineSoftmax<T>& softmax, const Scores& program,
                      const KeptEntries<2 * kSize>& kept, bool partial, Real (&scores)[kSize],
                      Real (&weights)[kSize], Real (&out)[kOutSize]) {
  const Real unit = program.to_logits(scores);
  if (partial) kept.drop_others(scores);
  Real correction[2];
  const auto emit = [&](int i, Real a, Real b) { weights[i] = a, weights[i + 1] = b; };
  if (softmax.absorb(scores, unit, /*is_first=*/false, correction, emit))
    scale_rows(out, correction);
  program.drop_out(weights);
}

template <typename E>
__global__ void __launch_bounds__(E::kThreads, 1)
    forward_kernel(const __grid_constant__ AttentionParams p,
                   const __grid_constant__ Schedule schedule, int first_block,
                   const __grid_constant__ Tables tables) {
  using Real = typename E::Real;
  E engine(p, schedule, first_block + blockIdx.y);
  const Origin own = engine.origin();
  OnlineSoftmax<typename E::T> softmax(sink_of<Real>(p, own.batch, own.head));
  typename E::Result out = {};
  while (engine.next_step()) {
    auto pairs = engine.pairs(tables);
    typename E::Fragment scores, weights;
    if (!engine.begin(pairs, [&] { engine.template a_bt<0, 0>(scores); })) continue;
    engine.wait(scores);
    weigh(softmax, pairs.program, pairs.kept, pairs.mask.partial(), scores, weights, out);
    engine.template add_a_b<1>(out, weights);
  }

  auto totals = softmax.totals(boost_of<Real>(p));
  totals.finish(p, {p.out, own.batch, own.own}, own.batch, own.head, engine.has_first_columns());
  engine.store(out, totals.inverse, p.out, totals.earlier_factor);
}

}  // namespace jsa::cuda::general

// Forward mode for float32, float64 and heads above 256.
#pragma once

#include "cuda/device/tangent.cuh"
#include "cuda/general/engine.cuh"

namespace jsa::cuda::general {

struct Tangent {
  using Params = TangentParams;
  static constexpr Axis kOwn = Axis::kQuery;
  static constexpr int kOwned = 2, kScored = 2, kSummed = 2, kResults = 1, kFragments = 2;

  JSA_DEVICE static const Tensor& owned(const Params& p, int i) {
    return i ? p.along.query : p.query;
  }
  JSA_DEVICE static const Tensor& streamed(const Params& p, int i) {
    return i == 0 ? p.key : i == 1 ? p.along.key : i == 2 ? p.value : p.along.value;
  }
};

template <typename E>
__global__ void __launch_bounds__(E::kThreads, 1)
    tangent_kernel(const __grid_constant__ TangentParams p,
                   const __grid_constant__ Schedule schedule,
                   const __grid_constant__ Tables tables) {
  using T = typename E::T;
  using Real = typename E::Real;
  E engine(p, schedule, blockIdx.y);
  const Origin own = engine.origin();
  TangentWeights<T> rows;
  rows.begin(p, own);
  typename E::Result d_out = {};
  while (engine.next_step()) {
    auto pairs = engine.pairs(tables);
    typename E::Fragment scores, d_scores;
    const auto multiply = [&] {
      engine.template a_bt<0, 0>(scores);
      engine.template a_bt<1, 0>(d_scores);
      engine.template a_bt<0, 1, /*kAdds=*/true>(d_scores);
    };
    if (!engine.begin(pairs, multiply)) continue;
    engine.wait(scores, d_scores);
    rows.weigh(p, own, pairs.program, pairs.kept, pairs.mask.partial(), scores, d_scores,
               [&](int i, Real a, Real b, Real d_a, Real d_b) {
                 scores[i] = a, scores[i + 1] = b, d_scores[i] = d_a, d_scores[i + 1] = d_b;
               });
    pairs.program.drop_out(scores);
    pairs.program.drop_out(d_scores);
    engine.template add_a_b<2>(d_out, d_scores);
    engine.template add_a_b<3>(d_out, scores);
  }

  JSA_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Real sum = rows.finish_row(p, own, half, engine.has_first_columns());
    const T* const out = rows.out_row(p, own, half);
    JSA_UNROLL
    for (int i = 0; i < E::kResultColumns / 2; ++i) {
      if (half_of(i) != half || engine.column(i) >= p.out.width) continue;
      d_out[i] = d_out[i] * boost_of<Real>(p) - sum * Real(out[engine.column(i)]);
    }
  }
  engine.store(d_out, {1, 1}, p.d_out);
}

}  // namespace jsa::cuda::general

// Forward mode of the backward pass, for one pair. With weights P, logits L, G = dot(d_out, v) and
// a prime for a tangent, the logit's gradient is P (G - delta). So its tangent is
//   P' (G - delta) + P (G' - delta'),  where P' = P (L' - lse').
#pragma once

#include "cuda/device/softmax.cuh"

namespace jsa::cuda {

// A query's row of SecondOrder::totals.
template <typename Real>
struct QueryTotals {
  Real number[SecondOrder::kColumns];

  // `start` is the head's row for token 0. A negative token gets weights of 0.
  JSA_DEVICE void load(const Real* start, const Tensor& totals, int token) {
    const Real* const row = start + greater(token, 0) * totals.token_stride();
    JSA_UNROLL
    for (int n = 0; n < SecondOrder::kColumns; ++n)
      number[n] = token >= 0 ? __ldg(row + n) : n == SecondOrder::kLogSum ? INFINITY : 0;
  }
};

// The logit is rounded before the maximum is taken from it, as in a large row (see Base).
template <typename Real>
JSA_DEVICE Real saved_weight(const Pair& at, Real product, Real scale, Real row_max, Real log_sum) {
  const Real logit = rounded_product(Program::in_units(at, product, scale), Program::unit(scale));
  return power_of_two((logit - row_max - log_sum) * Real(kLog2E));
}

// What a dropped pair gives for `x` may be NaN.
template <typename Real>
JSA_DEVICE Real weighted(Real weight, Real x) {
  return weight == 0 ? 0 : weight * x;
}

template <typename Real>
struct PairTangents {
  Real weight_tangent, d_score, d_score_tangent;
  Real terms[greater(Program::kSums, 1)];

  // `d_weight` is G, or 0 if dropout has dropped the pair. Each is followed by its tangent.
  JSA_DEVICE PairTangents(const Pair& at, bool is_kept, Real scale, Real boost,
                          const QueryTotals<Real>& query, Real product, Real tangent, Real d_weight,
                          Real d_tangent) {
    const auto [row_max, log_sum, delta, lse_tangent, delta_tangent] = query.number;
    const Real weight = is_kept ? saved_weight(at, product, scale, row_max, log_sum) : 0;
    const Real direction = rounded_product(tangent, scale);
    const Real growth =
        Program::derivative(at, product, scale, direction, static_cast<Real*>(nullptr)) -
        lse_tangent;
    const Real centered = d_weight * boost - delta;
    weight_tangent = weighted(weight, growth);
    d_score = weighted(weight, centered);
    d_score_tangent = weighted(weight, growth * centered + (d_tangent * boost - delta_tangent));
    Program::second_order(at, product, scale, direction, d_score, d_score_tangent, terms);
  }
};

}  // namespace jsa::cuda

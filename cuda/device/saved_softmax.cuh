// For the derivatives: a fragment's weights once more, from the statistics that were saved.
#pragma once

#include "cuda/device/softmax.cuh"

namespace jsa::cuda {

// One of the workspace's per-query arrays, for each entry of a fragment. Queries are its rows when
// they are owned, and its columns when they are streamed.
template <Axis kOwn, typename Real, int kSize>
class QueryValues {
 public:
  // `values` starts at the fragment's first query.
  JSA_DEVICE explicit QueryValues(const Real* values) {
    if constexpr (kOwn == Axis::kQuery) {
      pairs_[0] = {{values[fragment_row(0)], values[fragment_row(1)]}};
    } else {
      JSA_UNROLL
      for (int i = 0; i < kSize; i += 4) {
        pairs_[i / 4] = *reinterpret_cast<const Pair*>(values + fragment_column(i));
      }
    }
  }

  JSA_DEVICE Real operator[](int entry) const {
    return kOwn == Axis::kQuery ? pairs_[0].value[half_of(entry)]
                                : pairs_[entry / 4].value[entry % 2];
  }

 private:
  struct alignas(2 * sizeof(Real)) Pair {
    Real value[2];
  } pairs_[kSize / 4];
};

struct QueryIndex {
  int token, head;
};

// Gives the query of each entry of a tile's fragment.
template <Axis kOwn>
JSA_DEVICE auto queries_from(Origin at) {
  return [at](int entry) {
    return QueryIndex{kOwn == Axis::kQuery ? at.own + fragment_row(half_of(entry))
                                           : at.streamed + fragment_column(entry),
                      at.head};
  };
}

// Whether any query of the warp's fragment has the shift of a large row: see Base::shift.
template <Axis kOwn, int kSize, typename Real>
JSA_DEVICE bool any_large_row(const Real* shifts) {
  // Lanes share the looking, since this is in every step of the backward pass.
  constexpr int kQueries = kOwn == Axis::kQuery ? 16 : 2 * kSize, kEach = ceil_div(kQueries, 32);
  const auto own = reinterpret_cast<const Vector<Real, kEach>*>(shifts)[lane() % kQueries];
  bool found = false;
  JSA_UNROLL
  for (int i = 0; i < kEach; ++i) found |= isnan(own.value[i]);
  return __any_sync(kAllLanes, found);
}

// For a fragment with a large row: turns scores into the logarithms of their weights. A logit is a
// score times `unit`.
template <typename Real, int kSize, typename QueryOf>
JSA_DEVICE void subtract_statistics(Real (&scores)[kSize], Real unit, const Problem& p, int batch,
                                    QueryOf query_of) {
  const Real* const row_max = p.row_max.row<Real>(batch, 0, 0);
  const Real* const log_sum = p.log_sum.row<Real>(batch, 0, 0);
  JSA_UNROLL
  for (int i = 0; i < kSize; ++i) {
    const QueryIndex query = query_of(i);  // Padding is clamped: its results go nowhere.
    const int64_t index =
        int64_t{lesser(greater(query.token, 0), p.query.tokens - 1)} * p.query.heads +
        lesser(query.head, p.query.heads - 1);
    scores[i] = rounded_product(scores[i], unit) - __ldg(row_max + index) - __ldg(log_sum + index);
  }
}

template <typename T, Axis kOwn, typename Real, int kSize, typename QueryOf>
JSA_DEVICE void recompute_weights(Real (&scores)[kSize], Real unit,
                                  const QueryValues<kOwn, Real, kSize>& shift, bool any_large,
                                  const Problem& p, int batch, QueryOf query_of) {
  if (__builtin_expect(any_large, false)) {
    subtract_statistics(scores, unit, p, batch, query_of);
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) scores[i] = power_of_two(scores[i] * Real(kLog2E));
    return;
  }
  const Real to_exponent = unit * Base<T>::kPerLogit;
  JSA_UNROLL
  for (int i = 0; i < kSize; ++i)
    scores[i] = Base<T>::power(fma(scores[i], to_exponent, -shift[i]));
}

// Turns the weights' gradient into the scores', before the scale.
template <Axis kOwn, typename Real, int kSize>
JSA_DEVICE void pull_back_softmax(Real (&gradient)[kSize], const Real (&weights)[kSize],
                                  const QueryValues<kOwn, Real, kSize>& delta) {
  JSA_UNROLL
  for (int i = 0; i < kSize; ++i) gradient[i] = weights[i] * (gradient[i] - delta[i]);
}

}  // namespace jsa::cuda

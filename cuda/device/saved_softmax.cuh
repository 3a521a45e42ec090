// For the derivatives: recomputes a fragment's weights from the forward pass's saved statistics.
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
      const Pair* const own = reinterpret_cast<const Pair*>(values + fragment_column(0));
      JSA_UNROLL
      for (int j = 0; j < kSize / 4; ++j) pairs_[j] = own[4 * j];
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

// Whether any query of the warp's fragment is a large row (see Base), marked by a shift of 0.
template <Axis kOwn, int kSize, typename Real>
JSA_DEVICE bool any_large_row(const Real* shifts) {
  // Each lane checks only a few queries, since this runs in every step of the backward pass.
  constexpr int kQueries = kOwn == Axis::kQuery ? 16 : 2 * kSize, kEach = ceil_div(kQueries, 32);
  const auto own = reinterpret_cast<const Vector<Real, kEach>*>(shifts)[lane() % kQueries];
  bool found = false;
  JSA_UNROLL
  for (int i = 0; i < kEach; ++i) found |= own.value[i] == 0;
  return __any_sync(kAllLanes, found);
}

// The workspace's statistics from `first_row` on, or null if the fragment has no large row.
template <Axis kOwn, int kSize, typename Real>
JSA_DEVICE const Statistics<Real>* large_rows(const Real* shifts, const Workspace& workspace,
                                              int64_t first_row) {
  if (!any_large_row<kOwn, kSize>(shifts)) return nullptr;
  return static_cast<const Statistics<Real>*>(workspace.statistics) + first_row;
}

// An entry's query, counted from the fragment's first.
template <Axis kOwn>
JSA_DEVICE int query_of(int entry) {
  return kOwn == Axis::kQuery ? fragment_row(half_of(entry)) : fragment_column(entry);
}

// An entry's query, counted from the thread's first, which makes it a compile-time constant.
template <Axis kOwn>
JSA_DEVICE constexpr int queries_past_first(int entry) {
  return kOwn == Axis::kQuery ? 8 * half_of(entry) : entry / 4 * 8 + entry % 2;
}

// A large row's shift would be rounded too coarsely, so it is 0, and row_max and log_sum are
// subtracted from the score instead. A logit is a score times `unit`.
template <typename T, typename Real>
JSA_DEVICE Real shifted_if_large(Real score, Real unit, Statistics<Real> row) {
  const Real shifted = rounded_product(score, unit) - row.row_max - row.log_sum;
  return row.row_max != 0 ? shifted * divide<T>(1, unit) : score;
}

// `of_entry` gives each entry's statistics.
template <typename T, typename Real, int kSize, typename OfEntry>
JSA_DEVICE void shift_large_rows(Real (&scores)[kSize], Real unit, OfEntry of_entry) {
  JSA_UNROLL
  for (int i = 0; i < kSize; ++i) scores[i] = shifted_if_large<T>(scores[i], unit, of_entry(i));
}

// The same with an array of Statistics, in which the fragment's first query has index `first`.
template <typename T, Axis kOwn, typename Real, int kSize>
JSA_DEVICE void shift_large_rows(Real (&scores)[kSize], Real unit, const void* statistics,
                                 int64_t first = 0) {
  const auto* const own =
      static_cast<const Statistics<Real>*>(statistics) + first + query_of<kOwn>(0);
  shift_large_rows<T>(scores, unit, [own](int i) { return own[queries_past_first<kOwn>(i)]; });
}

template <typename T, Axis kOwn, typename Real, int kSize>
JSA_DEVICE void recompute_weights(Real (&scores)[kSize], Real unit,
                                  const QueryValues<kOwn, Real, kSize>& shift) {
  const Real to_exponent = unit * Base<T>::kPerLogit;
  JSA_UNROLL
  for (int i = 0; i < kSize; ++i)
    scores[i] = Base<T>::power(fma(scores[i], to_exponent, -shift[i]));
}

// dS = P * (dP - delta), in place of dP. The scale is applied later.
template <Axis kOwn, typename Real, int kSize>
JSA_DEVICE void pull_back_softmax(Real (&gradient)[kSize], const Real (&weights)[kSize],
                                  const QueryValues<kOwn, Real, kSize>& delta) {
  JSA_UNROLL
  for (int i = 0; i < kSize; ++i) gradient[i] = weights[i] * (gradient[i] - delta[i]);
}

}  // namespace jsa::cuda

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

  JSA_DEVICE QueryValues() : pairs_{} {}

  // For a shift: whether any query of the warp's fragment has the mark of a large row.
  JSA_DEVICE bool any_large() const {
    bool found = false;
    JSA_UNROLL
    for (int i = 0; i < (kOwn == Axis::kQuery ? 1 : kSize / 4); ++i) {
      found |= isnan(pairs_[i].value[0]) | isnan(pairs_[i].value[1]);
    }
    return __any_sync(kAllLanes, found);
  }

  JSA_DEVICE Real& of_row(int half) { return pairs_[0].value[half]; }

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

// A logit is a score times `unit`, and `shift` comes from Base::shift.
template <typename T, Axis kOwn, int kSize>
class SavedSoftmax {
  using Real = RealOf<T>;
  using Values = QueryValues<kOwn, Real, kSize>;

 public:
  JSA_DEVICE explicit SavedSoftmax(const Values& shift)
      : shift_(shift), any_large_(shift.any_large()) {}

  // Comes first. Where a row is large, it subtracts the statistics here, one after the other.
  template <typename QueryOf>
  JSA_DEVICE void normalize(Real (&scores)[kSize], Real unit, const Problem& p, int batch,
                            QueryOf query_of) {
    to_exponent_ = unit * Base<T>::kPerLogit;
    if (__builtin_expect(!any_large_, true)) return;
    const Real* const row_max = p.row_max.row<Real>(batch, 0, 0);
    const Real* const log_sum = p.log_sum.row<Real>(batch, 0, 0);
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const QueryIndex query = query_of(i);  // Padding is clamped: its results go nowhere.
      const int64_t index =
          int64_t{lesser(greater(query.token, 0), p.query.tokens - 1)} * p.query.heads +
          lesser(query.head, p.query.heads - 1);
      scores[i] =
          rounded_product(scores[i], unit) - __ldg(row_max + index) - __ldg(log_sum + index);
    }
    to_exponent_ = Base<T>::kPerLogit;
    shift_ = Values();
  }

  JSA_DEVICE Real weight(const Real (&scores)[kSize], int i) const {
    return Base<T>::power(fma(scores[i], to_exponent_, -shift_[i]));
  }

  // Both, in place.
  template <typename QueryOf>
  JSA_DEVICE void to_weights(Real (&scores)[kSize], Real unit, const Problem& p, int batch,
                             QueryOf query_of) {
    normalize(scores, unit, p, batch, query_of);
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) scores[i] = weight(scores, i);
  }

 private:
  Values shift_;
  const bool any_large_;
  Real to_exponent_;
};

// Turns the weights' gradient into the scores', before the scale.
template <Axis kOwn, typename Real, int kSize>
JSA_DEVICE void pull_back_softmax(Real (&gradient)[kSize], const Real (&weights)[kSize],
                                  const QueryValues<kOwn, Real, kSize>& delta) {
  JSA_UNROLL
  for (int i = 0; i < kSize; ++i) gradient[i] = weights[i] * (gradient[i] - delta[i]);
}

}  // namespace jsa::cuda

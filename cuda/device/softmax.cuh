// The softmax and its derivative on fragments. Exponents are in base 2, as the hardware has them.
#pragma once

#include <cfloat>

#include "cuda/device/fragment.cuh"
#include "cuda/launch.h"

namespace jsa::cuda {

constexpr double kLog2E = 1.4426950408889634;
constexpr double kLn2 = 0.6931471805599453;

JSA_DEVICE double power_of_two(double x) { return exp2(x); }

JSA_DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename Real>
struct RowTotals {
  Real inverse[2];  // 0 for a row with no kept key
  Real lse[2];

  JSA_DEVICE void store_lse(const Tensor& target, int batch, int first_token, int head) const {
    const int half = lane() % 4, token = first_token + fragment_row(half);
    if (half < 2 && token < target.tokens) {
      *target.result_row<Real>(batch, token, head) = half ? lse[1] : lse[0];
    }
  }
};

template <typename Real>
class OnlineSoftmax {
 public:
  // Turns scores into weights. If it returns true, what was accumulated from earlier weights
  // must be multiplied by `correction`.
  template <int kSize>
  JSA_DEVICE bool absorb(Real (&scores)[kSize], Real scale_log2, Real (&correction)[2]) {
    Real peak[4] = {scores[0], scores[1], scores[2], scores[3]};
    JSA_UNROLL
    for (int i = 4; i < kSize; ++i) peak[i % 4] = fmax(peak[i % 4], scores[i]);
    Real top[2] = {fmax(peak[0], peak[1]) * scale_log2, fmax(peak[2], peak[3]) * scale_log2};

    const bool moves =
        __any_sync(kAllLanes, top[0] > shift_[0] + kHeadroom || top[1] > shift_[1] + kHeadroom);
    if (moves) {
      JSA_UNROLL
      for (int half = 0; half < 2; ++half) {
        top[half] = fmax(top[half], __shfl_xor_sync(kAllLanes, top[half], 1));
        top[half] = fmax(top[half], __shfl_xor_sync(kAllLanes, top[half], 2));
        top[half] = fmax(top[half], shift_[half]);
        correction[half] = power_of_two(shift_[half] - top[half]);
        shift_[half] = top[half];
        sum_[half] *= correction[half];
      }
    }

    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) {
      scores[i] = power_of_two(fma(scores[i], scale_log2, -shift_[half_of(i)]));
      sum_[half_of(i)] += scores[i];
    }
    return moves;
  }

  JSA_DEVICE RowTotals<Real> totals() const {
    RowTotals<Real> totals;
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      Real sum = sum_[half] + __shfl_xor_sync(kAllLanes, sum_[half], 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if constexpr (std::is_same_v<Real, float>) {
        // The exact forms are subroutine calls, which would stall products that are in flight.
        totals.inverse[half] = sum == 0 ? 0 : __fdividef(1, sum);
        totals.lse[half] = (shift_[half] + __log2f(sum)) * Real(kLn2);
      } else {
        totals.inverse[half] = sum == 0 ? 0 : 1 / sum;
        totals.lse[half] = (shift_[half] + log2(sum)) * kLn2;
      }
    }
    return totals;
  }

 private:
  // The shift follows the maximum only once a weight would pass 2^kHeadroom, which float16 holds
  // with ease. Most steps then skip the rescaling.
  static constexpr Real kHeadroom = 6;
  // Finite, so that a row of dropped scores gives weights of 0 and not NaN.
  static constexpr Real kLowest = std::is_same_v<Real, float> ? -FLT_MAX : -DBL_MAX;

  Real shift_[2] = {kLowest, kLowest};
  Real sum_[2] = {0, 0};  // of this thread's columns only
};

// Applies `update(entry, value)` with each entry's own query's value. Queries are a fragment's
// rows when they are owned, and its columns when they are streamed.
template <Axis kOwn, int kSize, typename Real, typename Update>
JSA_DEVICE void with_query_values(const Real* values, Update update) {
  struct alignas(2 * sizeof(Real)) Pair {
    Real value[2];
  };
  JSA_UNROLL
  for (int i = 0; i < kSize; i += 4) {
    const Pair pair = kOwn == Axis::kQuery
                          ? Pair{{values[fragment_row(0)], values[fragment_row(1)]}}
                          : *reinterpret_cast<const Pair*>(values + fragment_column(i));
    JSA_UNROLL
    for (int e = 0; e < 4; ++e) update(i + e, pair.value[kOwn == Axis::kQuery ? e / 2 : e % 2]);
  }
}

// `shift` and `delta` are the workspace's arrays, from the fragment's first query on.
template <Axis kOwn, typename Real, int kSize>
JSA_DEVICE void recompute_weights(Real (&scores)[kSize], Real scale_log2, const Real* shift) {
  with_query_values<kOwn, kSize>(shift, [&](int i, Real value) {
    scores[i] = power_of_two(fma(scores[i], scale_log2, -value));
  });
}

// Turns the weights' gradient into the scores', before the scale.
template <Axis kOwn, typename Real, int kSize>
JSA_DEVICE void pull_back_softmax(Real (&gradient)[kSize], const Real (&weights)[kSize],
                                  const Real* delta) {
  with_query_values<kOwn, kSize>(
      delta, [&](int i, Real value) { gradient[i] = weights[i] * (gradient[i] - value); });
}

}  // namespace jsa::cuda

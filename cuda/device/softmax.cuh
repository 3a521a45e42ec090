// The softmax and its derivative on fragments.
#pragma once

#include <cfloat>

#include "cuda/device/fragment.cuh"
#include "cuda/launch.h"

namespace jsa::cuda {

constexpr double kLog2E = 1.4426950408889634;
constexpr double kLn2 = 0.6931471805599453;

// Where a running maximum starts: finite, so that dropped scores give weights of 0 and not NaN.
template <typename Real>
constexpr Real kLowest = std::is_same_v<Real, float> ? -FLT_MAX : -DBL_MAX;

JSA_DEVICE double power_of_two(double x) { return exp2(x); }

JSA_DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// In 16 bits, the hardware's: the exact one is a subroutine, which stalls products in flight.
template <typename T>
JSA_DEVICE RealOf<T> divide(RealOf<T> a, RealOf<T> b) {
  return sizeof(T) == 2 ? __fdividef(a, b) : a / b;
}

// The base of the exponents, for inputs of type T. In 16 bits it is 2, as the hardware has it.
// Wider types stay in base e: converting a large lse there and back would cost them two bits.
template <typename T>
struct Base {
  using Real = RealOf<T>;
  static constexpr bool kIsTwo = sizeof(T) == 2;
  static constexpr Real kPerLogit = kIsTwo ? kLog2E : 1;

  JSA_DEVICE static Real power(Real x) { return power_of_two(kIsTwo ? x : x * Real(kLog2E)); }

  JSA_DEVICE static Real lse(Real shift, Real sum) {
    return kIsTwo ? (shift + __log2f(sum)) * Real(kLn2) : shift + log(sum);
  }
};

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

// Weights are base^(score - shift). Any shift gives the same softmax, so it need not be the row's
// maximum: a step first tries the shift that it has, and looks for the maximum only if the weights
// come out too large. Most steps then take no maximum and rescale nothing.
template <typename T>
class OnlineSoftmax {
  using Real = RealOf<T>;

 public:
  // A sink is the first logit of each row.
  JSA_DEVICE explicit OnlineSoftmax(Real sink = -INFINITY) : OnlineSoftmax(sink, sink) {}

  JSA_DEVICE OnlineSoftmax(Real upper_sink, Real lower_sink) {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real sink = half ? lower_sink : upper_sink;
      shift_[half] = fmax(sink * Base<T>::kPerLogit, kLowest<Real>);
      sum_[half] = sink == -INFINITY ? 0 : 0.25;
    }
  }

  // Calls `emit(i, weight i, weight i + 1)` for each even i, and again if it has to start over.
  // If it returns true, what was accumulated from earlier weights must be multiplied by
  // `correction`. `is_first` only saves a try that is sure to fail.
  template <int kSize, typename Emit>
  JSA_DEVICE bool absorb(const Real (&scores)[kSize], Real to_exponent, bool is_first,
                         Real (&correction)[2], Emit emit) {
    return absorb(scores, to_exponent, is_first, correction, emit, [](int) {});
  }

  // Unless `is_first`, `beside(i)` runs once for each even i, ahead of those weights.
  template <int kSize, typename Emit, typename Beside>
  JSA_DEVICE bool absorb(const Real (&scores)[kSize], Real to_exponent, bool is_first,
                         Real (&correction)[2], Emit emit, Beside beside) {
    Real sum[2];
    const auto weigh = [&](bool is_try) {
      JSA_UNROLL
      for (int i = 0; i < kSize; i += 2) {
        if (is_try) beside(i);
        const int half = half_of(i);
        const Real a = Base<T>::power(fma(scores[i], to_exponent, -shift_[half]));
        const Real b = Base<T>::power(fma(scores[i + 1], to_exponent, -shift_[half]));
        sum[half] = i < 4 ? a + b : sum[half] + (a + b);
        emit(i, a, b);
      }
    };
    bool moves = is_first;
    if (!moves) {
      weigh(true);
      moves = __any_sync(kAllLanes, fmax(sum[0], sum[1]) > kLargestSum);
    }
    if (moves) {
      move_to_maximum(scores, to_exponent, correction);
      weigh(false);
    }
    sum_[0] += sum[0];
    sum_[1] += sum[1];
    return moves;
  }

  // `boost` goes into the inverses.
  JSA_DEVICE RowTotals<Real> totals(Real boost) const {
    RowTotals<Real> totals;
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      Real sum = sum_[half] + __shfl_xor_sync(kAllLanes, sum_[half], 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      totals.inverse[half] = sum == 0 ? 0 : divide<T>(boost, sum);
      totals.lse[half] = Base<T>::lse(shift_[half], sum);
    }
    return totals;
  }

 private:
  template <int kSize>
  JSA_DEVICE void move_to_maximum(const Real (&scores)[kSize], Real to_exponent,
                                  Real (&correction)[2]) {
    Real peak[4] = {scores[0], scores[1], scores[2], scores[3]};
    JSA_UNROLL
    for (int i = 4; i < kSize; ++i) peak[i % 4] = fmax(peak[i % 4], scores[i]);
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      Real top = fmax(fmax(peak[2 * half], peak[2 * half + 1]) * to_exponent, shift_[half]);
      top = fmax(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmax(top, __shfl_xor_sync(kAllLanes, top, 2));
      correction[half] = Base<T>::power(shift_[half] - top);
      shift_[half] = top;
      sum_[half] *= correction[half];
    }
  }

  // Of one thread's weights in one row and step. Each of them then fits in float16.
  static constexpr Real kLargestSum = 4096;

  Real shift_[2];
  Real sum_[2];  // of this thread's quarter of the columns
};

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

template <typename T, Axis kOwn, typename Real, int kSize>
JSA_DEVICE void recompute_weights(Real (&scores)[kSize], Real to_exponent,
                                  const QueryValues<kOwn, Real, kSize>& shift) {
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

// The online softmax on fragments.
#pragma once

#include "common/masking.h"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/program.cuh"
#include "cuda/workspace.h"

namespace jsa::cuda {

constexpr double kLog2E = 1.4426950408889634;

// Never fused with an addition that follows.
JSA_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
JSA_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

JSA_DEVICE double power_of_two(double x) { return exp2(x); }

JSA_DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 16-bit inputs use the fast division: the exact one is a subroutine, which stalls MMAs in flight.
template <typename T>
JSA_DEVICE RealOf<T> divide(RealOf<T> a, RealOf<T> b) {
  return sizeof(T) == 2 ? __fdividef(a, b) : a / b;
}

// The base of the softmax's exponentials, for inputs of type T. In 16 bits it is 2, to match ex2.
// Wider types stay in base e: converting a large lse to base 2 and back would cost them two bits.
//
// An exponent normally takes one instruction, fma(score, factor, -shift), and carries the shift's
// rounding error. In a *large row*, one with |maximum| > kLarge, that error would show, or even
// overflow. There, every pass rounds the logit first, and subtracts the maximum, which then cancels
// exactly.
template <typename T>
struct Base {
  using Real = RealOf<T>;
  static constexpr bool kIsTwo = sizeof(T) == 2;
  static constexpr Real kPerLogit = kIsTwo ? kLog2E : 1;
  static constexpr Real kLarge = kIsTwo ? kLargeLogitIn16Bits : 8;

  JSA_DEVICE static Real power(Real x) { return power_of_two(kIsTwo ? x : x * Real(kLog2E)); }
  JSA_DEVICE static Real logarithm(Real x) { return kIsTwo ? __logf(x) : log(x); }

  // The lse in this base, for the derivatives. A shift of 0 marks a large row (saved_softmax.cuh).
  JSA_DEVICE static Real shift(Real row_max, Real log_sum) {
    if (log_sum == kLowest<Real>) return INFINITY;
    return fabs(row_max) > kLarge ? 0 : (row_max + log_sum) * kPerLogit;
  }
};

template <typename Real>
struct alignas(2 * sizeof(Real)) Statistics {
  Real row_max, log_sum;

  JSA_DEVICE static Statistics of(const Problem& p, int batch, int token, int head) {
    if (token < 0) return {0, kLowest<Real>};
    return {*p.row_max.row<Real>(batch, token, head), *p.log_sum.row<Real>(batch, token, head)};
  }

  // The statistics that an earlier call stored, if results accumulate. Being results, they have
  // the whole batch and do not broadcast.
  JSA_DEVICE static Statistics earlier(const Problem& p, int batch, int token, int head) {
    if (!p.accumulates || token < 0) return {kLowest<Real>, kLowest<Real>};
    return {*p.row_max.result_row<Real>(batch, token, head),
            *p.log_sum.result_row<Real>(batch, token, head)};
  }

  // The form that `shift_large_rows` takes: zeros, unless `shift` marks a large row.
  JSA_DEVICE Statistics if_large(Real shift) const { return shift == 0 ? *this : Statistics{}; }
};

// The finished softmax of a thread's two rows: the factors for the output, and the statistics.
template <typename T>
struct RowTotals {
  using Real = RealOf<T>;

  Real inverse[2];  // 1 / sum, or 0 for a row with no kept key
  Real log_sum[2], row_max[2];
  Real earlier_factor = 0;  // rescales what `out` holds for row `lane() % 2`, if it accumulates

  // Each lane of a quad stores one of the four numbers. `token` and `head` are row `lane() % 2`'s.
  JSA_DEVICE void store_statistics(const AttentionState& p, int batch, int token, int head) const {
    const bool is_max = lane() & 2;
    Tensor target = p.log_sum;
    target.data = is_max ? p.row_max.data : p.log_sum.data;
    if (token >= 0)
      *target.result_row<Real>(batch, token, head) = is_max ? own(row_max) : own(log_sum);
  }

  // The tile kernels' epilogue: merges with any earlier results, and stores the statistics.
  JSA_DEVICE void finish(const Problem& p, const RowTokens<>& tokens, int batch, int head,
                         bool stores = true) {
    const int token = tokens.own(p.out);
    if (p.accumulates) join(Statistics<Real>::earlier(p, batch, token, head));
    if (stores) store_statistics(p, batch, token, head);
  }

  // Merges in the softmax of the same queries over other keys. `other` is for row `lane() % 2`.
  JSA_DEVICE void join(Statistics<Real> other) {
    const Real top = fmax(own(row_max), other.row_max);
    const auto sum = [&](Real of_max, Real of_log_sum) {
      return power_of_two((of_max - top + of_log_sum) * Real(kLog2E));
    };
    const Real earlier = sum(other.row_max, other.log_sum), fresh = sum(own(row_max), own(log_sum));
    const Real total = earlier + fresh, reciprocal = total == 0 ? 0 : divide<T>(1, total);
    earlier_factor = earlier * reciprocal;
    // From here on, a lane needs only the statistics of row `lane() % 2`.
    row_max[0] = row_max[1] = top;
    log_sum[0] = log_sum[1] = total == 0 ? kLowest<Real> : Base<T>::logarithm(total);
    JSA_UNROLL
    for (int half = 0; half < 2; ++half)
      inverse[half] *= __shfl_sync(kAllLanes, fresh * reciprocal, half, /*width=*/4);
    __syncwarp();
  }

 private:
  JSA_DEVICE static Real own(const Real (&pair)[2]) { return lane() % 2 ? pair[1] : pair[0]; }
};

// Online softmax with lazy rescaling. Weights are exp(logit - max), where max need not be the row's
// true maximum. A step first tries the max that it has, and finds the true one only if the weights
// come out too large. Most steps then take no maximum and rescale nothing.
template <typename T>
class OnlineSoftmax {
  using Real = RealOf<T>;

 public:
  // An attention sink is the first logit of its row. The row's four lanes each start with a quarter
  // of its weight of 1.
  JSA_DEVICE explicit OnlineSoftmax(Real sink = -INFINITY) : OnlineSoftmax(sink, sink) {}

  JSA_DEVICE OnlineSoftmax(Real upper_sink, Real lower_sink) : max_{upper_sink, lower_sink} {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      sum_[half] = max_[half] == -INFINITY ? 0 : isnan(max_[half]) ? max_[half] : Real(0.25);
    }
    is_large_ = has_large_row();
  }

  // Turns a step's scores, which it may overwrite, into weights. A logit is a score times `unit`.
  // Calls `emit(i, weight i, weight i + 1)` for each even i, and again if the try fails. If it
  // returns true, the output so far must be multiplied by `correction`. `is_first` skips the try.
  template <int kSize, typename Emit>
  JSA_DEVICE bool absorb(Real (&scores)[kSize], Real unit, bool is_first, Real (&correction)[2],
                         Emit emit) {
    return absorb(scores, unit, is_first, correction, emit, [](int) {});
  }

  // To interleave other work, `beside(i)` runs before weights i and i + 1 of the try, if one runs.
  template <int kSize, typename Emit, typename Beside>
  JSA_DEVICE bool absorb(Real (&scores)[kSize], Real unit, bool is_first, Real (&correction)[2],
                         Emit emit, Beside beside) {
    Real sum[2], to_exponent = unit * Base<T>::kPerLogit, shift[] = {shift_of(0), shift_of(1)};
    const auto weigh = [&](bool is_try) {
      JSA_UNROLL
      for (int i = 0; i < kSize; i += 2) {
        if (is_try) beside(i);
        const int half = half_of(i);
        const Real a = Base<T>::power(fma(scores[i], to_exponent, -shift[half]));
        const Real b = Base<T>::power(fma(scores[i + 1], to_exponent, -shift[half]));
        sum[half] = i < 4 ? a + b : sum[half] + (a + b);
        emit(i, a, b);
      }
    };
    bool moves = is_first || Program::kTakesMaximum || (Program::kChangesScores && is_rising_);
    if (!moves) {
      weigh(true);
      moves = __any_sync(kAllLanes, is_large_ | (fmax(sum[0], sum[1]) > kLargestSum));
    }
    if (moves) {
      move_to_maximum(scores, unit, correction);
      shift[0] = shift_of(0), shift[1] = shift_of(1);
      is_large_ = has_large_row();
      if (Program::kChangesScores)
        is_rising_ = __any_sync(kAllLanes, fmin(correction[0], correction[1]) < 8 / kLargestSum);
      if (__builtin_expect(__any_sync(kAllLanes, is_large_), false)) {
        JSA_UNROLL
        for (int i = 0; i < kSize; ++i) {
          scores[i] = rounded_product(scores[i], unit) - finite_max(half_of(i));
        }
        to_exponent = Base<T>::kPerLogit, shift[0] = shift[1] = 0;
      }
      weigh(false);
    }
    sum_[0] += sum[0];
    sum_[1] += sum[1];
    return moves;
  }

  // `boost` is dropout's 1 / (1 - rate), and is folded into the inverses.
  JSA_DEVICE RowTotals<T> totals(Real boost) const {
    RowTotals<T> totals;
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real sum = sum_over_row(sum_[half]);
      totals.inverse[half] = sum == 0 ? 0 : divide<T>(boost, sum);
      totals.log_sum[half] = sum == 0 ? kLowest<Real> : Base<T>::logarithm(sum);
      totals.row_max[half] = finite_max(half);
    }
    return totals;
  }

 private:
  // Finite, so that dropped scores give weights of 0 and not NaN.
  JSA_DEVICE Real finite_max(int half) const { return fmax(max_[half], kLowest<Real>); }
  JSA_DEVICE Real shift_of(int half) const {
    return fmax(max_[half] * Base<T>::kPerLogit, kLowest<Real>);
  }

  JSA_DEVICE bool has_large_row() const {
    const auto is_large = [](Real x) { return (fabs(x) > Base<T>::kLarge) & (x != -INFINITY); };
    return is_large(max_[0]) | is_large(max_[1]);
  }

  template <int kSize>
  JSA_DEVICE void move_to_maximum(const Real (&scores)[kSize], Real unit, Real (&correction)[2]) {
    Real peak[4] = {scores[0], scores[1], scores[2], scores[3]};
    JSA_UNROLL
    for (int i = 4; i < kSize; ++i) peak[i % 4] = fmax(peak[i % 4], scores[i]);
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real before = max_[half];
      Real top = fmax(rounded_product(fmax(peak[2 * half], peak[2 * half + 1]), unit), before);
      top = fmax(top, __shfl_xor_sync(kAllLanes, top, 1));
      max_[half] = fmax(top, __shfl_xor_sync(kAllLanes, top, 2));
      correction[half] = power_of_two((before - finite_max(half)) * Real(kLog2E));
      sum_[half] *= correction[half];
    }
  }

  // A try fails if a thread's weights in one row sum to more. Below it, each fits in float16.
  static constexpr Real kLargestSum = 4096;

  Real max_[2];
  Real sum_[2];  // of this thread's quarter of the columns
  bool is_large_;
  // Skips the try while the maximum keeps rising. Under a bias that grows from tile to tile, each
  // try would fail. In a row that has kept nothing yet, a try would treat a very low bias as -inf.
  bool is_rising_ = true;
};

}  // namespace jsa::cuda

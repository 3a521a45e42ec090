// Forward mode on fragments. With weights P from the saved statistics, and the logits' tangent dS,
//   d_lse = sum(P * dS)    d_out = (P * dS) V + P dV - d_lse * out
#pragma once

#include "cuda/device/scores.cuh"

namespace jsa::cuda {

// P and P * dS for one fragment of queries, and from those their d_lse.
template <typename T>
class TangentWeights {
  using Real = RealOf<T>;

 public:
  JSA_DEVICE void begin(const TangentParams& p, Origin at) {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto [row_max, log_sum] = statistics(p, at, half);
      shift_[half] = Base<T>::shift(row_max, log_sum);
      d_lse[half] = mean_[half] = 0;
    }
  }

  // From a step's products and their tangent, calls `emit(i, two of P, two of P * dS)` for even i.
  template <typename Scores, int kSize, typename Emit>
  JSA_DEVICE void weigh(const Problem& p, Origin at, const Scores& step,
                        const KeptEntries<2 * kSize>& kept, bool partial, Real (&scores)[kSize],
                        Real (&d_scores)[kSize], Emit emit) {
    if (Program::kChangesScores) step.push_forward(scores, d_scores);
    const Real scale = Program::kChangesScores ? 1 : step.scale(), unit = step.to_logits(scores);
    if (partial) kept.drop_others(scores);
    // A dropped pair's derivative may be NaN.
    JSA_UNROLL
    for (int i = 0; Program::kChangesScores && i < kSize; ++i)
      d_scores[i] = scores[i] == -INFINITY ? 0 : d_scores[i];
    const Real to_exponent = unit * Base<T>::kPerLogit;
    if (__builtin_expect(__any_sync(kAllLanes, (shift_[0] == 0) | (shift_[1] == 0)), false)) {
      const Statistics<Real> rows[] = {statistics(p, at, 0).if_large(shift_[0]),
                                       statistics(p, at, 1).if_large(shift_[1])};
      shift_large_rows<T>(scores, unit, [&](int i) { return rows[half_of(i)]; });
      center(scale, to_exponent, scores, d_scores);
    }
    JSA_UNROLL
    for (int i = 0; i < kSize; i += 2) {
      const int half = half_of(i);
      const Real a = Base<T>::power(fma(scores[i], to_exponent, -shift_[half]));
      const Real b = Base<T>::power(fma(scores[i + 1], to_exponent, -shift_[half]));
      const Real d_a = d_scores[i] * scale * a, d_b = d_scores[i + 1] * scale * b;
      d_lse[half] += d_a + d_b;
      emit(i, a, b, d_a, d_b);
    }
  }

  // Stores a row's d_lse, and returns how many times `out` to take from its sum of products.
  JSA_DEVICE Real finish_row(const TangentParams& p, Origin at, int half,
                             bool stores = true) const {
    const Real sum = sum_over_row(d_lse[half]);
    const int target = p.d_lse.address(at.batch, at.own + fragment_row(half));
    if (stores && lane() % 4 == 0 && target >= 0) {
      Real& result = *p.d_lse.result_row<Real>(at.batch, target, at.head);
      result = sum + mean_[half] + (p.d_lse.accumulates ? result : 0);
    }
    return sum;
  }

  JSA_DEVICE static const T* out_row(const Problem& p, Origin at, int half) {
    const int token = p.out.address(at.batch, at.own + fragment_row(half));
    return p.out.row<T>(at.batch, greater(token, 0), at.head);
  }

  Real d_lse[2];

 private:
  JSA_DEVICE static Statistics<Real> statistics(const Problem& p, Origin at, int half) {
    const int token = p.log_sum.address(at.batch, at.own + fragment_row(half));
    return Statistics<Real>::of(p, at.batch, token, at.head);
  }

  // Large logits put a row's whole weight on one key, and their tangent is large too. Once rounded
  // for a product, P * dS would not cancel against d_lse * out. So where one step has all of a
  // row's weight, the row's weighted mean is first subtracted from dS.
  template <int kSize>
  JSA_DEVICE void center(Real scale, Real to_exponent, const Real (&scores)[kSize],
                         Real (&d_scores)[kSize]) {
    Real total[2] = {}, mean[2] = {};
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const Real weight = Base<T>::power(fma(scores[i], to_exponent, -shift_[half_of(i)]));
      total[half_of(i)] += weight, mean[half_of(i)] += weight * d_scores[i];
    }
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real weight = sum_over_row(total[half]), weighted = sum_over_row(mean[half]);
      mean[half] = weight < kNearlyAll ? 0 : weight == 1 ? weighted : divide<T>(weighted, weight);
      mean_[half] += mean[half] * scale;
    }
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) d_scores[i] -= mean[half_of(i)];
  }

  static constexpr Real kNearlyAll = 1 - (sizeof(T) == 2   ? 0x1p-20
                                          : sizeof(T) == 4 ? 0x1p-22
                                                           : 0x1p-51);

  Real shift_[2], mean_[2];
};

// With the accumulators of d_out, for the 16-bit tensor-core kernels.
template <typename T, int kHeadSize>
struct TangentSums : TangentWeights<T> {
  float d_out[1][kHeadSize / 2];

  JSA_DEVICE void begin(const TangentParams& p, Origin at) {
    clear(d_out[0]);
    TangentWeights<T>::begin(p, at);
  }

  // Leaves P and P * dS packed, with dropout applied.
  template <typename Scores, int kSize>
  JSA_DEVICE void weigh(const Problem& p, Origin at, const Scores& step,
                        const KeptEntries<2 * kSize>& kept, bool partial, float (&scores)[kSize],
                        float (&d_scores)[kSize], uint32_t (&weights)[kSize / 2],
                        uint32_t (&d_weights)[kSize / 2]) {
    const auto emit = [&](int i, float a, float b, float d_a, float d_b) {
      weights[i / 2] = pack_pair<T>(a, b), d_weights[i / 2] = pack_pair<T>(d_a, d_b);
    };
    TangentWeights<T>::weigh(p, at, step, kept, partial, scores, d_scores, emit);
    step.drop_out(weights);
    step.drop_out(d_weights);
  }

  JSA_DEVICE void store(const TangentParams& p, Origin at, char* staging) {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = this->finish_row(p, at, half);
      const T* const out = this->out_row(p, at, half) + fragment_column(0);
      JSA_UNROLL
      for (int column = 0; column < kHeadSize; column += 8) {
        const auto pair =
            *reinterpret_cast<const Vector<T, 2>*>(out + (column < p.out.width ? column : 0));
        JSA_UNROLL
        for (int e = 0; e < 2; ++e) {
          float& entry = d_out[0][column / 2 + 2 * half + e];
          entry = entry * boost_of<float>(p) - sum * float(pair.value[e]);
        }
      }
    }
    store_fragment<T>(d_out[0], {1, 1}, staging, p.d_out, at.batch, at.own, at.head);
  }
};

}  // namespace jsa::cuda

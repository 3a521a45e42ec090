// Forward mode on fragments. With weights P from the saved statistics, and the logits' tangent dS,
//   d_lse = sum(P * dS)    d_out = (P * dS) V + P dV - d_lse * out
#pragma once

#include "cuda/device/scores.cuh"

namespace jsa::cuda {

// The accumulators of d_out and d_lse, for one fragment of queries.
template <typename T, int kHeadSize>
class TangentSums {
 public:
  JSA_DEVICE void begin(const TangentParams& p, Origin at) {
    clear(d_out[0]);
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto [row_max, log_sum] = statistics(p, at, half);
      shift_[half] = Base<T>::shift(row_max, log_sum);
      d_lse[half] = mean_[half] = 0;
    }
  }

  // Turns a step's products and their tangent into P and P * dS, packed, with dropout applied.
  template <typename Scores, int kSize>
  JSA_DEVICE void weigh(const Problem& p, Origin at, const Scores& step,
                        const KeptEntries<2 * kSize>& kept, bool partial, float (&scores)[kSize],
                        float (&d_scores)[kSize], uint32_t (&weights)[kSize / 2],
                        uint32_t (&d_weights)[kSize / 2]) {
    if (Program::kChangesScores) step.push_forward(scores, d_scores);
    const float scale = Program::kChangesScores ? 1 : step.scale(), unit = step.to_logits(scores);
    if (partial) kept.drop_others(scores);
    // A dropped pair's derivative may be NaN.
    JSA_UNROLL
    for (int i = 0; Program::kChangesScores && i < kSize; ++i)
      d_scores[i] = scores[i] == -INFINITY ? 0 : d_scores[i];
    const float to_exponent = unit * float{kLog2E};
    if (__builtin_expect(__any_sync(kAllLanes, (shift_[0] == 0) | (shift_[1] == 0)), false)) {
      const Statistics<float> rows[] = {statistics(p, at, 0).if_large(shift_[0]),
                                        statistics(p, at, 1).if_large(shift_[1])};
      shift_large_rows<T>(scores, unit, [&](int i) { return rows[half_of(i)]; });
      center(scale, to_exponent, scores, d_scores);
    }
    JSA_UNROLL
    for (int i = 0; i < kSize; i += 2) {
      const int half = half_of(i);
      const float a = power_of_two(fma(scores[i], to_exponent, -shift_[half]));
      const float b = power_of_two(fma(scores[i + 1], to_exponent, -shift_[half]));
      const float d_a = d_scores[i] * scale * a, d_b = d_scores[i + 1] * scale * b;
      d_lse[half] += d_a + d_b;
      weights[i / 2] = pack_pair<T>(a, b), d_weights[i / 2] = pack_pair<T>(d_a, d_b);
    }
    step.drop_out(weights);
    step.drop_out(d_weights);
  }

  JSA_DEVICE void store(const TangentParams& p, Origin at, char* staging) {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_over_row(d_lse[half]);
      const int place = at.own + fragment_row(half), target = p.d_lse.address(at.batch, place);
      if (lane() % 4 == 0 && target >= 0) {
        float& result = *p.d_lse.result_row<float>(at.batch, target, at.head);
        result = sum + mean_[half] + (p.d_lse.accumulates ? result : 0);
      }
      const int token = greater(p.out.address(at.batch, place), 0);
      const T* const out = p.out.row<T>(at.batch, token, at.head) + fragment_column(0);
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

  float d_out[1][kHeadSize / 2], d_lse[2];

 private:
  JSA_DEVICE static Statistics<float> statistics(const Problem& p, Origin at, int half) {
    const int token = p.log_sum.address(at.batch, at.own + fragment_row(half));
    return Statistics<float>::of(p, at.batch, token, at.head);
  }

  // Large logits put a row's whole weight on one key, and their tangent is large too. Once rounded
  // to 16 bits, P * dS would not cancel against d_lse * out. So where one step has all of a row's
  // weight, the row's weighted mean is first subtracted from dS.
  template <int kSize>
  JSA_DEVICE void center(float scale, float to_exponent, const float (&scores)[kSize],
                         float (&d_scores)[kSize]) {
    float total[2] = {}, mean[2] = {};
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const float weight = power_of_two(fma(scores[i], to_exponent, -shift_[half_of(i)]));
      total[half_of(i)] += weight, mean[half_of(i)] += weight * d_scores[i];
    }
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float weight = sum_over_row(total[half]), weighted = sum_over_row(mean[half]);
      mean[half] = weight < 1 - 0x1p-20f ? 0 : weight == 1 ? weighted : divide<T>(weighted, weight);
      mean_[half] += mean[half] * scale;
    }
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) d_scores[i] -= mean[half_of(i)];
  }

  float shift_[2], mean_[2];
};

}  // namespace jsa::cuda

// The score keywords on one step's fragment, between its first product and its softmax.
#pragma once

#include "cuda/device/kept.cuh"
#include "cuda/device/saved_softmax.cuh"
#include "cuda/launch.h"

namespace jsa::cuda {

// A head's keywords as fragments need them, so that Hopper's scheduler can work them out.
template <typename T>
struct HeadFactors : HeadScores<RealOf<T>> {
  using Real = RealOf<T>;
  Real to_cap;      // from a product to the tanh's argument
  Real unit;        // from a product, or its tanh, to a logit
  Real unit_slope;  // in that unit

  JSA_DEVICE static HeadFactors of(const Problem& p, int batch, int head) {
    const auto scores = HeadScores<Real>::of(p, batch, head);
    const Real cap = p.scores.softcap, unit = cap == 0 ? scores.scale : cap;
    // Finite, since they may meet a score or a distance of 0.
    const auto ratio = [](Real a, Real b) {
      return greater(lesser(divide<T>(a, b), -kLowest<Real>), kLowest<Real>);
    };
    return {scores, cap == 0 ? 0 : ratio(scores.scale, cap), unit, ratio(scores.slope, unit)};
  }
};

// Where a call has one keyword alone, a loop can be compiled for it with no branches.
enum class Only { kUnknown, kSoftcap, kSlopes, kDropout };

JSA_DEVICE Only only_keyword(const Scores& s) {
  const bool caps = s.softcap != 0, slopes = bool{s.slopes}, drops = bool{s.query_draws};
  if (caps + slopes + drops != 1 || s.key_positions) return Only::kUnknown;
  return caps ? Only::kSoftcap : slopes ? Only::kSlopes : Only::kDropout;
}

// T is the inputs' type. Each keyword is a pass of its own, behind a branch of the whole warp.
template <typename T, Variant kVariant, Axis kOwn, int kColumns, Only kOnly = Only::kUnknown>
class StepOptions {
  using Real = RealOf<T>;
  using Fragment = Real[kColumns / 2];
  using Values = QueryValues<kOwn, Real, kColumns / 2>;
  static constexpr bool kAny = has_options(kVariant), kBiases = kVariant == Variant::kEverything;
  static constexpr bool kOwnsQueries = kOwn == Axis::kQuery;

 public:
  template <typename Factors>
  JSA_DEVICE StepOptions(const Problem& p, const Factors& head, Origin at)
      : p_(p),
        at_(at),
        to_cap_(head.to_cap),
        unit_(kAny ? head.unit : Real(p.scale)),
        unit_slope_(head.unit_slope) {
    const int64_t difference =
        int64_t{at.own} - at.streamed + (kOwnsQueries ? head.position : -head.position);
    is_ahead_ = difference < kTile || has_positions();
    first_difference_ = Real(difference + fragment_row(0) - fragment_column(0));
    if (drops()) {
      survivors_.load_survivors(p.scores, kOwnsQueries ? head.query_draws : head.key_draws,
                                kOwnsQueries ? head.key_draws : head.query_draws, at);
    }
  }

  // Under ALiBi, keys are met from last to first, so the maximum rises until they have passed the
  // queries. A bias may be so low that the softmax's try would take all of a row for dropped.
  JSA_DEVICE bool needs_maximum() const {
    return (slopes() && is_ahead_) || (kBiases && p_.scores.any_biases());
  }

  // Takes the softcap's tanh. The factor in front of it is left to `unit`.
  JSA_DEVICE void cap(Fragment& scores) const {
    if (!caps()) return;
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) scores[i] = hyperbolic_tangent(scores[i] * to_cap_);
  }

  JSA_DEVICE void push_through_cap(const Fragment& capped, Fragment& tangent) const {
    if (!caps()) return;
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) tangent[i] *= fma(-capped[i], capped[i], Real(1));
  }

  // After `cap`. Returns what turns the scores into logits.
  JSA_DEVICE Real add_terms(Fragment& scores) const {
    if (slopes()) {
      for_each_distance(
          [&](int i, Real distance) { scores[i] = fma(-unit_slope_, distance, scores[i]); });
    }
    if (!kBiases || !p_.scores.any_biases()) return unit_;
    const Biases<Real> biases(p_, at_.batch, at_.head);
    for_each_pair([&](int i, int query, int key) {
      scores[i] = fma(scores[i], unit_, biases.at(query, key, biases.place(query, key)));
    });
    return 1;
  }

  JSA_DEVICE void drop_out(Fragment& weights) const {
    if (drops()) survivors_.drop_others(weights, 0);
  }

  JSA_DEVICE void drop_out(uint32_t (&packed)[kColumns / 4]) const {
    if (drops()) survivors_.clear_others(packed);
  }

  // After `cap`. Turns scores into weights, less those dropped out, and the gradient of those into
  // that of the products, before the scale. The first query has `first_row` in the workspace, and
  // `shift` and `delta` start at its entries there, or in a copy.
  JSA_DEVICE void pull_back(const Gradients& g, Fragment& scores, Fragment& gradient,
                            const KeptEntries<kColumns>& kept, bool partial, const Real* shift,
                            const Real* delta, const Workspace& workspace,
                            int64_t first_row) const {
    constexpr bool kSums = kBiases && kOwnsQueries;
    drop_out(gradient);
    const Real boost = kAny ? Real(p_.scores.boost) : 1;
    const Values deltas(delta);
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) gradient[i] = fma(gradient[i], boost, -deltas[i]);

    // The cap's slope goes in last only where the logits' own gradient is needed: that takes
    // registers.
    Fragment cap_slope;
    if (caps()) {
      JSA_UNROLL
      for (int i = 0; i < kColumns / 2; ++i) {
        cap_slope[i] = fma(-scores[i], scores[i], Real(1));
        if (!kSums) gradient[i] *= cap_slope[i];
      }
    }
    const Real unit = add_terms(scores);
    if (partial) kept.drop_others(scores);
    if (__builtin_expect(any_large_row<kOwn, kColumns / 2>(shift), false))
      shift_large_rows<T, kOwn>(scores, unit, workspace.statistics, first_row);
    recompute_weights<T>(scores, unit, Values(shift));
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) gradient[i] *= scores[i];
    if (kSums && g.any_of_scores()) add_gradients(g, gradient);
    if (kSums && caps()) {
      JSA_UNROLL
      for (int i = 0; i < kColumns / 2; ++i) gradient[i] *= cap_slope[i];
    }
    if (!kOwnsQueries) drop_out(scores);
  }

  JSA_DEVICE void pull_back(const Gradients& g, Fragment& scores, Fragment& gradient,
                            const KeptEntries<kColumns>& kept, bool partial,
                            const Workspace& workspace, int64_t first_row) const {
    pull_back(g, scores, gradient, kept, partial, static_cast<Real*>(workspace.shift) + first_row,
              static_cast<Real*>(workspace.delta) + first_row, workspace, first_row);
  }

 private:
  JSA_DEVICE static bool has(Only keyword, bool is_given) {
    return kAny && (kOnly == Only::kUnknown ? is_given : kOnly == keyword);
  }
  JSA_DEVICE bool caps() const { return has(Only::kSoftcap, to_cap_ != 0); }
  JSA_DEVICE bool slopes() const { return has(Only::kSlopes, bool{p_.scores.slopes}); }
  JSA_DEVICE bool drops() const { return has(Only::kDropout, bool{p_.scores.query_draws}); }

  JSA_DEVICE bool has_positions() const {
    return kAny && kOnly == Only::kUnknown && p_.scores.key_positions;
  }

  template <typename Visit>
  JSA_DEVICE void for_each_distance(Visit visit) const {
    if (!has_positions()) {
      JSA_UNROLL
      for (int i = 0; i < kColumns / 2; ++i)
        visit(i, fabs(first_difference_ + Real(8 * half_of(i) - i / 4 * 8 - i % 2)));
      return;
    }
    const Table& own = kOwnsQueries ? p_.scores.query_positions : p_.scores.key_positions;
    const Table& streamed = kOwnsQueries ? p_.scores.key_positions : p_.scores.query_positions;
    const int32_t* const rows = own.of<int32_t>(at_.batch) + at_.own + fragment_row(0);
    const int row[] = {__ldg(rows), __ldg(rows + 8)};
    // The step that stands in for no tiles starts past the table's end.
    const int first = lesser(at_.streamed, streamed.columns - kColumns) + fragment_column(0);
    const int2* const columns =
        reinterpret_cast<const int2*>(streamed.of<int32_t>(at_.batch) + first);
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; i += 4) {
      const int2 pair = __ldg(columns + i);
      JSA_UNROLL
      for (int e = 0; e < 4; ++e) visit(i + e, Real(__sad(row[e / 2], e % 2 ? pair.y : pair.x, 0)));
    }
  }

  JSA_DEVICE static Real hyperbolic_tangent(Real x) {
    if constexpr (sizeof(T) == 2) {
      asm("tanh.approx.f32 %0, %0;" : "+f"(x));
      return x;
    } else {
      return tanh(x);
    }
  }

  // By address. A place with no token is given the first.
  template <typename Visit>
  JSA_DEVICE void for_each_pair(Visit visit) const {
    const auto token = [&](bool is_query, int place) {
      return greater((is_query ? p_.query : p_.key).address(at_.batch, place), 0);
    };
    const int own[] = {token(kOwnsQueries, at_.own + fragment_row(0)),
                       token(kOwnsQueries, at_.own + fragment_row(1))};
    const int streamed = at_.streamed + fragment_column(0);
    JSA_UNROLL
    for (int n = 0; n < kColumns / 4; ++n) {
      const int column = token(!kOwnsQueries, streamed + n / 2 * 8 + n % 2);
      JSA_UNROLL
      for (int half = 0; half < 2; ++half) {
        visit(n / 2 * 4 + 2 * half + n % 2, kOwnsQueries ? own[half] : column,
              kOwnsQueries ? column : own[half]);
      }
    }
  }

  JSA_DEVICE void add_gradients(const Gradients& g, const Fragment& d_logits) const {
    if (blockIdx.y != 0) return;  // The others repeat these scores for further columns of a result.
    const Biases<Real> biases(p_, at_.batch, at_.head);
    if (g.d_bias || g.d_sparse_bias) {
      for_each_pair([&](int i, int query, int key) {
        biases.add_gradient(g, query, key, biases.place(query, key), d_logits[i]);
      });
    }
    if (!g.row_sums) return;
    Real row_sum[2] = {};
    for_each_distance(
        [&](int i, Real distance) { row_sum[half_of(i)] += g.row_term(d_logits[i], distance); });
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real sum = sum_over_row(row_sum[half]);
      const int token = g.d_query.address(at_.batch, at_.own + fragment_row(half));
      if (lane() % 4 == 0) biases.add_row_sum(g, token, sum);
    }
  }

  const Problem& p_;
  const Origin at_;
  const Real to_cap_, unit_, unit_slope_;
  bool is_ahead_;
  Real first_difference_;  // of positions, at the thread's first entry
  KeptEntries<kColumns> survivors_;
};

}  // namespace jsa::cuda

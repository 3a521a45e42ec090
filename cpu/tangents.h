// Forward mode of attention, and of its backward pass. `Pairs` is TilePairs or RowPairs.
//
// With weights P, logits L and a prime for a tangent, P' = P (L' - lse').
#pragma once

#include "cpu/scores.h"

namespace jsa::cpu::JSA_ISA {

// The inputs and their tangents, and from those each step's P and L'.
template <typename Pairs>
class MovingLogits {
 public:
  template <typename Params>
  static auto owners(const Params& p) {
    return Pairs::owners(p);
  }

 protected:
  using Real = typename Pairs::Real;
  using ByQuery = typename Pairs::template Operand<Axis::kQuery>;
  using ByKey = typename Pairs::template Operand<Axis::kKey>;

  template <typename Params>
  MovingLogits(const Params& p, Arena& arena)
      : pairs_(p, arena),
        query_(arena, p.dtype, p.query),
        query_tangent_(arena, p.dtype, p.along.query),
        key_(arena, p.dtype, p.key, p.edges->key),
        key_tangent_(arena, p.dtype, p.along.key, p.edges->key_tangent),
        value_(arena, p.dtype, p.value, p.edges->value),
        value_tangent_(arena, p.dtype, p.along.value, p.edges->value_tangent),
        weights_(arena.take<Real>(Pairs::kCapacity)),
        logit_tangents_(arena.take<Real>(Pairs::kCapacity)),
        scores_(arena.take<Real>(p.scores.program ? Pairs::kCapacity : 0)),
        score_tangents_(arena.take<Real>(p.scores.program ? Pairs::kCapacity : 0)) {}

  // Calls `visit(scores)` with the logits in weights_, and their tangents in logit_tangents_.
  template <typename Visit, typename... Operands>
  void for_each_step(typename Pairs::Owner owner, Visit visit, Operands&... operands) {
    const auto step = [&](const auto& scores) {
      pairs_.dot(weights_, query_, key_);
      scores.to_logits(weights_, scores_);
      pairs_.drop_others(weights_);
      pairs_.dot(logit_tangents_, query_tangent_, key_);
      pairs_.template dot<Into::kAdd>(logit_tangents_, query_, key_tangent_);
      scores.push_forward(scores_, logit_tangents_, score_tangents_);
      visit(scores);
    };
    pairs_.for_each_step(owner, step, query_, query_tangent_, key_, key_tangent_, value_,
                         value_tangent_, operands...);
  }

  // The tangent of a dropped pair, and the lse's gradient of a query with no pair, may be NaN.
  static Vector<Real> weighted(Vector<Real> weight, Vector<Real> x) {
    return weight == 0 ? Vector<Real>{} : weight * x;
  }

  Pairs pairs_;
  ByQuery query_, query_tangent_;
  ByKey key_, key_tangent_, value_, value_tangent_;
  Real *const weights_, *const logit_tangents_, *const scores_, *const score_tangents_;
};

// lse' = sum P L', and out' = (sum P L' v - lse' out) + sum P v'.
template <typename Pairs>
class Tangent : public MovingLogits<Pairs> {
  using Base = MovingLogits<Pairs>;
  using Real = typename Pairs::Real;
  using Sums = typename Pairs::Sums;
  using Base::logit_tangents_, Base::pairs_, Base::weights_;

 public:
  template <typename Params>
  Tangent(const Params& p, Arena& arena)
      : Base(p, arena),
        out_(arena, p.dtype, p.out),
        row_max_(arena, kDTypeOf<Real>, p.row_max),
        log_sum_(arena, kDTypeOf<Real>, p.log_sum),
        d_lse_(arena, kDTypeOf<Real>, p.d_lse),
        by_weights_(arena, kDTypeOf<Real>, p.d_out),
        by_values_(arena, kDTypeOf<Real>, p.d_out),
        wide_out_(arena, kDTypeOf<Real>, p.wide_out) {}

  template <typename Params>
  void run(const Params& p, typename Pairs::Owner owner) {
    const auto step = [&](const auto& scores) {
      for (int i = 0; i < pairs_.count(); i += kLanes<Real>) {
        Vector<Real>&weight = vector_at(weights_ + i), &tangent = vector_at(logit_tangents_ + i);
        weight = exponential<Real>(weight - pairs_.of_query(row_max_, 0, i) -
                                   pairs_.of_query(log_sum_, 0, i));
        tangent = Base::weighted(weight, tangent);
      }
      pairs_.add_up(d_lse_, logit_tangents_);
      scores.drop_out(weights_, p.scores.boost);
      scores.drop_out(logit_tangents_, p.scores.boost);
      pairs_.add_weighted(by_weights_, logit_tangents_, this->value_);
      pairs_.add_weighted(by_values_, weights_, this->value_tangent_);
      pairs_.add_weighted(wide_out_, weights_, this->value_);
    };
    this->for_each_step(owner, step, out_, row_max_, log_sum_, d_lse_, by_weights_, by_values_,
                        wide_out_);
    // Where one key has all the weight, the difference is then exactly 0, however large L' is.
    pairs_.update(by_weights_, d_lse_, out_, [](Real sum, Real d_lse, Real out) {
      return sum - greater(d_lse * out, kLowest<Real>);
    });
    pairs_.update(by_weights_, d_lse_, by_values_,
                  [](Real sum, Real, Real by_values) { return sum + by_values; });
    by_weights_.store(owner);
    d_lse_.store(owner);
    if (p.wide_out.data) wide_out_.store(owner);
  }

 private:
  typename Base::ByQuery out_, row_max_, log_sum_;
  Sums d_lse_, by_weights_, by_values_, wide_out_;
};

// With G = dot(d_out, v), the logits' gradient is P (G - delta), and so its tangent is
// P' (G - delta) + P (G' - delta'). It runs by query and then by key.
template <typename Pairs>
class BackwardTangent : public MovingLogits<Pairs> {
  using Base = MovingLogits<Pairs>;
  using Real = typename Pairs::Real;
  using Base::logit_tangents_, Base::pairs_, Base::weights_;
  static constexpr bool kByKey = Pairs::kOwn == Axis::kKey;

 public:
  template <typename Params>
  BackwardTangent(const Params& p, Arena& arena)
      : Base(p, arena),
        d_out_(arena, p.dtype, p.d_out),
        totals_(arena, kDTypeOf<Real>, p.totals),
        gradient_(arena, p.dtype, kByKey ? p.d_key : p.d_query, p.edges->d_key),
        d_value_(arena, p.dtype, p.d_value, p.edges->d_value),
        d_scores_(arena.take<Real>(Pairs::kCapacity)),
        d_score_tangents_(arena.take<Real>(Pairs::kCapacity)) {}

  template <typename Params>
  void run(const Params& p, typename Pairs::Owner owner) {
    const Real scale = scale_of<Real>(p, owner.batch);
    const auto step = [&](const auto& scores) {
      pull_back_softmax(scores, p.scores.boost);
      scores.pull_back_tangent(this->scores_, this->score_tangents_, d_scores_, d_score_tangents_,
                               kByKey || p.only_measures);
      if constexpr (kByKey) {
        scores.drop_out(weights_, p.scores.boost);
        pairs_.add_weighted(gradient_, d_score_tangents_, this->query_, scale);
        pairs_.add_weighted(gradient_, d_scores_, this->query_tangent_, scale);
        pairs_.add_weighted(d_value_, weights_, d_out_);
      } else if (!p.only_measures) {
        pairs_.add_weighted(gradient_, d_score_tangents_, this->key_);
        pairs_.add_weighted(gradient_, d_scores_, this->key_tangent_);
      }
    };
    this->for_each_step(owner, step, d_out_, totals_, gradient_, d_value_);
    if (!p.only_measures) gradient_.store(owner, scale);
    if (kByKey) d_value_.store(owner);
  }

 private:
  // Leaves P' in weights_, and the logits' gradient and its tangent.
  template <typename Scores>
  void pull_back_softmax(const Scores& scores, Real boost) {
    pairs_.dot(d_scores_, d_out_, this->value_);
    pairs_.dot(d_score_tangents_, d_out_, this->value_tangent_);
    scores.drop_out(d_scores_, boost);
    scores.drop_out(d_score_tangents_, boost);
    for (int i = 0; i < pairs_.count(); i += kLanes<Real>) {
      const auto total = [&](int column) { return pairs_.of_query(totals_, column, i); };
      const Vector<Real> weight = exponential<Real>(
          vector_at(weights_ + i) - total(SecondOrder::kRowMax) - total(SecondOrder::kLogSum));
      const Vector<Real> growth = vector_at(logit_tangents_ + i) - total(SecondOrder::kLseTangent);
      const Vector<Real> centred = vector_at(d_scores_ + i) - total(SecondOrder::kDelta);
      Vector<Real>& tangent = vector_at(d_score_tangents_ + i);
      tangent =
          Base::weighted(weight, growth * centred + (tangent - total(SecondOrder::kDeltaTangent)));
      vector_at(d_scores_ + i) = Base::weighted(weight, centred);
      vector_at(weights_ + i) = Base::weighted(weight, growth);
    }
  }

  typename Base::ByQuery d_out_, totals_;
  typename Pairs::Sums gradient_, d_value_;
  Real *const d_scores_, *const d_score_tangents_;
};

}  // namespace jsa::cpu::JSA_ISA

// Attention and its gradients in the row engine.
// The backward pass runs by query and then by key, so that no two tasks add to the same gradient.
#pragma once

#include "cpu/row_pairs.h"

namespace jsa::cpu::JSA_ISA {

template <typename Pairs>
class RowForward {
  using Real = typename Pairs::Real;

 public:
  static constexpr auto owners = Pairs::owners;

  RowForward(const RowParams& p, Arena& arena)
      : pairs_(p, arena),
        query_(arena, p.dtype, p.query),
        key_(arena, p.dtype, p.key, p.edges->key),
        value_(arena, p.dtype, p.value, p.edges->value),
        out_(arena, p.dtype, p.out) {}

  void run(const RowParams& p, RowOrigin query) {
    Real maximum = kLowest<Real>, total = 0;
    const auto step = [&](const auto& scores) {
      const int count = pairs_.count();
      pairs_.dot(weights_, query_, key_);
      scores.to_logits(weights_);
      const Real before = maximum;
      for (int e = 0; e < count; ++e) maximum = greater(maximum, weights_[e]);
      for (int e = 0; e < count; e += kLanes<Real>)
        vector_at(weights_ + e) = exponential<Real>(vector_at(weights_ + e) - maximum);
      if (total != 0 && maximum != before) {
        const Real correction = exponential<Real>(splat(before - maximum))[0];
        total *= correction;
        for (int i = 0; i < p.out.width; ++i) out_.own[i] *= correction;
      }
      Real sum = 0;
      for (int e = 0; e < count; ++e) sum += weights_[e];
      total += sum;
      scores.drop_out(weights_);
      pairs_.add_weighted(out_, weights_, value_);
    };
    pairs_.for_each_step(query, step, query_, key_, value_, out_);
    const RowResult<Real> result(p, query.batch, query.token, query.head, maximum, total);
    out_.store(query, result.factor);
    result.store_statistics(p, query.batch, query.token, query.head);
  }

 private:
  Pairs pairs_;
  typename Pairs::template Operand<Axis::kQuery> query_;
  typename Pairs::template Operand<Axis::kKey> key_, value_;
  typename Pairs::Sums out_;
  alignas(kScratchAlignment) Real weights_[Pairs::kCapacity];
};

template <typename Pairs>
class RowBackward {
  using Real = typename Pairs::Real;
  static constexpr bool kByKey = Pairs::kOwn == Axis::kKey;
  enum Column { kRowMax, kLogSum, kDelta };  // of the totals

 public:
  static constexpr auto owners = Pairs::owners;

  RowBackward(const RowBackwardParams& p, Arena& arena)
      : pairs_(p, arena),
        query_(arena, p.dtype, p.query),
        d_out_(arena, p.dtype, p.d_out),
        totals_(arena, kDTypeOf<Real>, p.totals),
        key_(arena, p.dtype, p.key, p.edges->key),
        value_(arena, p.dtype, p.value, p.edges->value),
        gradient_(arena, p.dtype, kByKey ? p.d_key : p.d_query, p.edges->d_key),
        d_value_(arena, p.dtype, p.d_value, p.edges->d_value) {}

  void run(const RowBackwardParams& p, RowOrigin owner) {
    const Real scale = scale_of<Real>(p, owner.batch);
    const auto step = [&](const auto& scores) {
      pull_back_softmax(p, scores);
      if constexpr (kByKey) {
        scores.drop_out(weights_, p.scores.boost);
        pairs_.add_weighted(gradient_, d_scores_, query_, scale);
        pairs_.add_weighted(d_value_, weights_, d_out_);
      } else if (!p.only_measures) {
        pairs_.add_weighted(gradient_, d_scores_, key_);
      }
    };
    if (!kByKey) store_totals(p, owner);
    pairs_.for_each_step(owner, step, query_, d_out_, totals_, key_, value_, gradient_, d_value_);
    if (!p.only_measures) gradient_.store(owner, scale);
    if (kByKey) d_value_.store(owner);
  }

 private:
  void store_totals(const RowBackwardParams& p, RowOrigin query) {
    const auto [batch, token, head] = query;
    Real* const totals = p.totals.result_row<Real>(batch, token, head);
    // Delta uses the same dot product as dP, so the two cancel exactly where a query has one key.
    HeadRows<Real>(p.dtype, p.d_out, batch, head).load(d_out_.own, token);
    totals[kRowMax] = *p.row_max.row<Real>(batch, token, head);
    totals[kLogSum] = *p.log_sum.row<Real>(batch, token, head);
    totals[kDelta] = -*p.d_lse.row<Real>(batch, token, head);
    HeadRows<Real>(p.dtype, p.out, batch, head).add_dots(totals + kDelta, d_out_.own, &token, 1);
  }

  // Leaves the weights, before dropout, and the products' gradient, before the scale.
  template <typename Scores>
  void pull_back_softmax(const RowBackwardParams& p, const Scores& scores) {
    Real saved[Pairs::kCapacity];
    pairs_.dot(weights_, query_, key_);
    pairs_.dot(d_scores_, d_out_, value_);
    scores.to_logits(weights_, saved);
    scores.drop_out(d_scores_, p.scores.boost);
    for (int i = 0; i < pairs_.count(); i += kLanes<Real>) {
      const auto total = [&](Column column) { return pairs_.of_query(totals_, column, i); };
      Vector<Real>&weight = vector_at(weights_ + i), &gradient = vector_at(d_scores_ + i);
      weight = exponential<Real>(weight - total(kRowMax) - total(kLogSum));
      gradient = weight * (gradient - total(kDelta));
    }
    scores.pull_back(saved, d_scores_, weights_, kByKey || p.only_measures);
  }

  Pairs pairs_;
  typename Pairs::template Operand<Axis::kQuery> query_, d_out_, totals_;
  typename Pairs::template Operand<Axis::kKey> key_, value_;
  typename Pairs::Sums gradient_, d_value_;
  alignas(kScratchAlignment) Real weights_[Pairs::kCapacity], d_scores_[Pairs::kCapacity];
};

}  // namespace jsa::cpu::JSA_ISA

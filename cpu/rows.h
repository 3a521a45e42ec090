// Attention in the row engine.
// The backward pass runs by query and then by key, so that no two tasks add to the same gradient.
#pragma once

#include "common/pair_rules.h"
#include "cpu/gather.h"
#include "cpu/scores.h"

namespace jsa::cpu::JSA_ISA {

template <typename T>
class RowEngine {
  using Real = typename T::Real;
  using Rows = Gather<T>;
  using Head = typename Rows::Head;

  template <Axis kOwn>
  struct Lines {
    static int tokens(const Problem& p) { return (kOwn == Axis::kQuery ? p.query : p.key).tokens; }
    static int heads(const Problem& p) { return (kOwn == Axis::kQuery ? p.query : p.key).heads; }
  };

  // One token under one query head, and its current batch of pairs.
  template <Axis kOwn>
  struct Batch {
    RowOrigin at;
    const Rows& rows;
    int count;

    void fill(const Interpreter& interpreter, int stages, int, int) const {
      const auto fill_with = [&](Code leaf, auto value) {
        int32_t* const values = interpreter.leaf<int32_t>(leaf, stages);
        for (int e = 0; values && e < count; ++e) values[e] = value(e);
      };
      constexpr bool kOwnsQuery = kOwn == Axis::kQuery;
      fill_with(kOwnsQuery ? Code::k_query : Code::k_key, [&](int) { return at.token; });
      fill_with(kOwnsQuery ? Code::k_key : Code::k_query, [&](int e) { return rows.token(e); });
      fill_with(Code::k_place, [&](int e) { return rows.place(e); });
    }
  };

  template <Axis kOwn>
  using Scores = PairScores<Real, Batch<kOwn>>;

 public:
  static Tasks<RowParams> forward(const RowParams& p) {
    return line_tasks<RowEngine, RowParams, Lines<Axis::kQuery>, &RowEngine::attend>(p);
  }

  static Tasks<RowBackwardParams> backward(const RowBackwardParams& p, Axis own) {
    return own == Axis::kQuery ? line_tasks<RowEngine, RowBackwardParams, Lines<Axis::kQuery>,
                                            &RowEngine::query_gradient>(p)
                               : line_tasks<RowEngine, RowBackwardParams, Lines<Axis::kKey>,
                                            &RowEngine::key_gradients>(p);
  }

  RowEngine(const Problem& p, Arena& arena)
      : own_(arena.take<Real>(p.key.width)),
        own_values_(arena.take<Real>(p.value.width)),
        sums_(arena.take<Real>(p.key.width)),
        value_sums_(arena.take<Real>(p.value.width)),
        rows_(arena, greater(p.key.width, p.value.width)),
        interpreter_(p, arena, Rows::kBatch) {}

 private:
  void attend(const RowParams& p, RowOrigin query) {
    const Head keys(p.key, query.batch, p.key_head(query.head));
    const Head values(p.value, query.batch, p.key_head(query.head));
    Rows::load(own_, p.query, query);
    std::memset(value_sums_, 0, values.width * sizeof(Real));
    Real maximum = kLowest<Real>, total = 0;
    for_each_batch<Axis::kQuery>(p, p.by_query, query, keys, values, [&](const auto& scores) {
      rows_.dot(weights_, own_, keys);
      scores.to_logits(weights_);
      const Real before = maximum;
      for (int e = 0; e < rows_.count(); ++e) maximum = greater(maximum, weights_[e]);
      for (int e = 0; e < rows_.count(); ++e) weights_[e] -= maximum;
      rows_.exponentiate(weights_);
      const Real correction = power_of_two<Real>(splat((before - maximum) * Real(kLog2E)))[0];
      Real sum = 0;
      for (int e = 0; e < rows_.count(); ++e) sum += weights_[e];
      scores.drop_out(weights_);
      total = total * correction + sum;
      rows_.add_weighted(value_sums_, weights_, values, correction);
    });
    const RowResult<Real> result(p, query.batch, query.token, query.head, maximum, total);
    Rows::store(p.out, query, value_sums_, result.factor);
    result.store_statistics(p, query.batch, query.token, query.head);
  }

  void query_gradient(const RowBackwardParams& p, RowOrigin query) {
    const auto [batch, token, head] = query;
    const Head keys(p.key, batch, p.key_head(head)), values(p.value, batch, p.key_head(head));
    Rows::load(own_, p.query, query);
    Rows::load(own_values_, p.d_out, query);
    Real* const totals = p.totals.result_row<Real>(batch, token, head);
    totals[0] = *p.row_max.row<Real>(batch, token, head);
    totals[1] = *p.log_sum.row<Real>(batch, token, head);
    totals[2] = rows_.dot(own_values_, p.out.row<T>(batch, token, head), values.width) -
                *p.d_lse.row<Real>(batch, token, head);

    std::memset(sums_, 0, keys.width * sizeof(Real));
    for_each_batch<Axis::kQuery>(p, p.by_query, query, keys, values, [&](const auto& scores) {
      pull_back_softmax(p, query, scores, keys, values);
      if (!p.only_measures) rows_.add_weighted(sums_, d_scores_, keys);
    });
    if (!p.only_measures) Rows::store(p.d_query, query, sums_, scale_of<Real>(p, batch));
  }

  void key_gradients(const RowBackwardParams& p, RowOrigin key) {
    Rows::load(own_, p.key, key);
    Rows::load(own_values_, p.value, key);
    std::memset(sums_, 0, p.key.width * sizeof(Real));
    std::memset(value_sums_, 0, p.value.width * sizeof(Real));
    const int group = p.query.heads / p.key.heads;
    for (int head = key.head * group; head < (key.head + 1) * group; ++head) {
      const Head queries(p.query, key.batch, head), d_out(p.d_out, key.batch, head);
      const RowOrigin at{key.batch, key.token, head};
      for_each_batch<Axis::kKey>(p, p.by_key, at, queries, d_out, [&](const auto& scores) {
        pull_back_softmax(p, at, scores, queries, d_out);
        rows_.add_weighted(sums_, d_scores_, queries);
        rows_.add_weighted(value_sums_, weights_, d_out);
      });
    }
    Rows::store(p.d_key, key, sums_, scale_of<Real>(p, key.batch));
    Rows::store(p.d_value, key, value_sums_, 1);
  }

  // The rows of `a` and `b` are asked for ahead of `visit`.
  template <Axis kOwn, typename Visit>
  void for_each_batch(const Problem& p, const RowLists& lists, RowOrigin at, const Head& a,
                      const Head& b, Visit visit) {
    const PairRules<kOwn> rules(p, at.batch, at.head, at.token);
    const auto take = [&](RowWalk<>::Pair& pair) {
      if ((pair.token = rules.look_up(p, pair.token)) < 0) return false;
      a.prefetch(pair.token), b.prefetch(pair.token);
      return true;
    };
    const int row =
        kOwn == Axis::kQuery ? pattern_row(lists, query_offset(p, at.batch), at.token) : at.token;
    rows_.for_each_batch({lists, lists.matrix(at.batch, at.head)}, row, take, [&] {
      visit(Scores<kOwn>(p, interpreter_, {at, rows_, rows_.count()}, /*may_drop=*/true));
    });
  }

  // Leaves the weights, after dropout, and the products' gradient, before the scale.
  template <Axis kOwn>
  void pull_back_softmax(const RowBackwardParams& p, RowOrigin at, const Scores<kOwn>& scores,
                         const Head& of_scores, const Head& of_d_weights) {
    const Real* const all_totals = p.totals.result_row<Real>(at.batch, 0, at.head);
    const auto totals = [&](int e) {
      return all_totals +
             (kOwn == Axis::kKey ? rows_.token(e) : at.token) * p.totals.token_stride();
    };
    rows_.dot(weights_, own_, of_scores);
    rows_.dot(d_scores_, own_values_, of_d_weights);
    Real saved[Rows::kBatch];
    scores.to_logits(weights_, saved);
    for (int e = 0; e < rows_.count(); ++e) weights_[e] = weights_[e] - totals(e)[0] - totals(e)[1];
    rows_.exponentiate(weights_);
    scores.drop_out(d_scores_, p.scores.boost);
    for (int e = 0; e < rows_.count(); ++e)
      d_scores_[e] = weights_[e] * (d_scores_[e] - totals(e)[2]);
    scores.pull_back(saved, d_scores_, weights_, kOwn == Axis::kKey || p.only_measures);
    if (kOwn == Axis::kKey) scores.drop_out(weights_, p.scores.boost);
  }

  // By query: its query and d_out. By key: its key and value.
  Real *own_, *own_values_, *sums_, *value_sums_;
  Rows rows_;
  Interpreter interpreter_;
  alignas(kScratchAlignment) Real weights_[Rows::kBatch] = {};
  Real d_scores_[Rows::kBatch];
};

}  // namespace jsa::cpu::JSA_ISA

// Attention in the row engine.
// The backward pass runs by query and then by key, so that no two tasks add to the same gradient.
#pragma once

#include "cpu/gather.h"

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
      : scale_(p.scale),
        own_(arena.take<Real>(p.key.width)),
        own_values_(arena.take<Real>(p.value.width)),
        sums_(arena.take<Real>(p.key.width)),
        value_sums_(arena.take<Real>(p.value.width)),
        rows_(arena, greater(p.key.width, p.value.width)) {}

 private:
  void attend(const RowParams& p, TileOrigin query) {
    const Head keys(p.key, query.batch, p.key_head(query.head));
    const Head values(p.value, query.batch, p.key_head(query.head));
    Rows::load(own_, p.query, query);
    std::memset(value_sums_, 0, values.width * sizeof(Real));
    Real maximum = Simd<Real>::kLowest, total = 0;
    for_each_batch<Axis::kQuery>(p, p.by_query, query, keys, values, [&] {
      rows_.dot(weights_, own_, keys);
      const Real before = maximum;
      for (int e = 0; e < rows_.count(); ++e) maximum = greater(maximum, weights_[e]);
      for (int e = 0; e < rows_.count(); ++e) weights_[e] = (weights_[e] - maximum) * scale_;
      rows_.exponentiate(weights_);
      const Real correction =
          power_of_two<Real>(splat((before - maximum) * scale_ * Real(kLog2E)))[0];
      Real sum = 0;
      for (int e = 0; e < rows_.count(); ++e) sum += weights_[e];
      total = total * correction + sum;
      rows_.add_weighted(value_sums_, weights_, values, correction);
    });
    Rows::store(p.out, query, value_sums_, total == 0 ? 0 : 1 / total);
    *p.lse.result_row<Real>(query.batch, query.token, query.head) =
        total == 0 ? -kInfinity : maximum * p.scale + __builtin_log(total);
  }

  void query_gradient(const RowBackwardParams& p, TileOrigin query) {
    const auto [batch, token, head] = query;
    const Head keys(p.key, batch, p.key_head(head)), values(p.value, batch, p.key_head(head));
    Rows::load(own_, p.query, query);
    Rows::load(own_values_, p.d_out, query);
    const Real lse = *p.lse.row<Real>(batch, token, head);
    const Real delta = rows_.dot(own_values_, p.out.row<T>(batch, token, head), values.width) -
                       *p.d_lse.row<Real>(batch, token, head);
    Real* const totals = p.totals.result_row<Real>(batch, token, head);
    totals[0] = lse, totals[1] = delta;

    std::memset(sums_, 0, keys.width * sizeof(Real));
    for_each_batch<Axis::kQuery>(p, p.by_query, query, keys, values, [&] {
      pull_back_softmax(keys, values, [&](int) { return lse; }, [&](int) { return delta; });
      rows_.add_weighted(sums_, d_scores_, keys);
    });
    Rows::store(p.d_query, query, sums_, scale_);
  }

  void key_gradients(const RowBackwardParams& p, TileOrigin key) {
    Rows::load(own_, p.key, key);
    Rows::load(own_values_, p.value, key);
    std::memset(sums_, 0, p.key.width * sizeof(Real));
    std::memset(value_sums_, 0, p.value.width * sizeof(Real));
    const int group = p.query.heads / p.key.heads;
    for (int head = key.head * group; head < (key.head + 1) * group; ++head) {
      const Head queries(p.query, key.batch, head), d_out(p.d_out, key.batch, head);
      const auto of_query = [&](int which) {
        return [start = p.totals.row<Real>(key.batch, 0, head) + which,
                stride = p.totals.token_stride()](int query) { return start[query * stride]; };
      };
      for_each_batch<Axis::kKey>(p, p.by_key, {key.batch, key.token, head}, queries, d_out, [&] {
        pull_back_softmax(queries, d_out, of_query(0), of_query(1));
        rows_.add_weighted(sums_, d_scores_, queries);
        rows_.add_weighted(value_sums_, weights_, d_out);
      });
    }
    Rows::store(p.d_key, key, sums_, scale_);
    Rows::store(p.d_value, key, value_sums_, 1);
  }

  // `line` has the query head. The rows of `a` and `b` are asked for ahead of `visit`.
  template <Axis kOwn, typename Visit>
  void for_each_batch(const Problem& p, const RowLists& lists, TileOrigin line, const Head& a,
                      const Head& b, Visit visit) {
    const PairCuts cuts(p, line.batch);
    const auto take = [&](RowWalk<>::Pair pair) {
      if (cuts.apply<kOwn>(line.token, pair.token) < 0) return false;
      a.prefetch(pair.token), b.prefetch(pair.token);
      return true;
    };
    rows_.for_each_batch({lists, lists.matrix(line.batch, line.head)}, line.token, take, visit);
  }

  template <typename Lse, typename Delta>
  void pull_back_softmax(const Head& of_scores, const Head& of_d_weights, Lse lse, Delta delta) {
    rows_.dot(weights_, own_, of_scores);
    rows_.dot(d_scores_, own_values_, of_d_weights);
    for (int e = 0; e < rows_.count(); ++e)
      weights_[e] = weights_[e] * scale_ - lse(rows_.token(e));
    rows_.exponentiate(weights_);
    for (int e = 0; e < rows_.count(); ++e)
      d_scores_[e] = weights_[e] * (d_scores_[e] - delta(rows_.token(e)));
  }

  const Real scale_;
  // By query: its query and d_out. By key: its key and value.
  Real *own_, *own_values_, *sums_, *value_sums_;
  Rows rows_;
  alignas(kScratchAlignment) Real weights_[Rows::kBatch] = {};
  Real d_scores_[Rows::kBatch];
};

}  // namespace jsa::cpu::JSA_ISA

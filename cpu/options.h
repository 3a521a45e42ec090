// The score keywords on one panel's scores, [streamed token, lane]. Each is a pass of its own.
#pragma once

#include "common/scores.h"
#include "cpu/panel.h"

namespace jsa::cpu::JSA_ISA {

template <typename Real, Axis kOwn>
class PanelOptions {
  static constexpr int kWidth = kPanel<Real>;
  static constexpr bool kOwnsQueries = kOwn == Axis::kQuery;

 public:
  // For `count` streamed tokens from `at.streamed` on.
  PanelOptions(const Problem& p, Origin at, int count)
      : p_(p), at_(at), count_(count), head_(HeadScores<Real>::of(p, at.batch, at.head)) {}

  // With a cap, also leaves its slopes, if there is a place for them. The scale is a pass too:
  // fused with the softmax's subtraction, it would not cancel against a large maximum.
  void to_logits(Real* scores, Real* cap_slopes = nullptr) const {
    const Real cap = p_.scores.softcap;
    const Real factor = cap == 0 ? head_.scale : lesser(head_.scale / cap, -kLowest<Real>);
    for (int i = 0; i < count_ * kWidth; i += kLanes<Real>) {
      Vector<Real>& score = vector_at(scores + i);
      score *= factor;
      if (cap == 0) continue;
      score = hyperbolic_tangent<Real>(score);
      if (cap_slopes) vector_at(cap_slopes + i) = 1 - score * score;
      score *= cap;
    }
    if (p_.scores.slopes) {
      for_each_distance([&](int i, Real distance) {
        scores[i] = fused_multiply_add(-head_.slope, distance, scores[i]);
      });
    }
    if (!p_.scores.any_biases()) return;
    const Biases<Real> biases(p_, at_.batch, at_.head);
    for_each_token_pair([&](int i, int query, int key) {
      scores[i] += biases.at(query, key, biases.place(query, key));
    });
  }

  // Clears what dropout drops, and multiplies the rest.
  void drop_out(Real* __restrict entries, Real factor = 1) const {
    if (!head_.query_draws) return;
    for_each_pair([&](int i, int query, int key) {
      const bool kept = survives(p_.scores, head_.query_draws[query], head_.key_draws[key]);
      entries[i] *= kept ? factor : 0;
    });
  }

  void add_gradients(const Gradients& g, const Real* d_logits) const {
    const Biases<Real> biases(p_, at_.batch, at_.head);
    if (g.d_bias || g.d_sparse_bias) {
      for_each_token_pair([&](int i, int query, int key) {
        biases.add_gradient(g, query, key, biases.place(query, key), d_logits[i]);
      });
    }
    if (!g.row_sums) return;
    Real sums[kTile] = {};
    for_each_distance([&](int i, Real distance) {
      sums[kOwnsQueries ? i % kWidth : i / kWidth] += g.row_term(d_logits[i], distance);
    });
    for (int i = 0; i < (kOwnsQueries ? kWidth : count_); ++i) {
      const int place = (kOwnsQueries ? at_.own : at_.streamed) + i;
      biases.add_row_sum(g, g.d_query.address(at_.batch, place), sums[i]);
    }
  }

 private:
  template <typename Visit>
  JSA_INLINE void for_each_pair(Visit visit) const {
    const Origin at = at_;
    for (int row = 0, count = count_; row < count; ++row) {
      for (int lane = 0; lane < kWidth; ++lane) {
        const int own = at.own + lane, streamed = at.streamed + row;
        visit(row * kWidth + lane, kOwnsQueries ? own : streamed, kOwnsQueries ? streamed : own);
      }
    }
  }

  // The same by address. A place with no token is given the first.
  template <typename Visit>
  JSA_INLINE void for_each_token_pair(Visit visit) const {
    if (!p_.query.addresses && !p_.key.addresses) return for_each_pair(visit);
    for_each_pair([&](int i, int query, int key) {
      visit(i, greater(p_.query.address(at_.batch, query), 0),
            greater(p_.key.address(at_.batch, key), 0));
    });
  }

  template <typename Visit>
  JSA_INLINE void for_each_distance(Visit visit) const {
    if (p_.scores.key_positions) {
      const int32_t* const queries = p_.scores.query_positions.template of<int32_t>(at_.batch);
      const int32_t* const keys = p_.scores.key_positions.template of<int32_t>(at_.batch);
      return for_each_pair([&](int i, int query, int key) {
        visit(i, std::abs(Real(int64_t{queries[query]} - keys[key])));
      });
    }
    const int first_query = kOwnsQueries ? at_.own : at_.streamed,
              first_key = kOwnsQueries ? at_.streamed : at_.own;
    const Real first = int64_t{head_.position} + first_query - first_key;
    for_each_pair([&](int i, int query, int key) {
      const Real difference = first + Real((query - first_query) - (key - first_key));
      visit(i, difference < 0 ? -difference : difference);
    });
  }

  const Problem& p_;
  const Origin at_;
  const int count_;
  const HeadScores<Real> head_;
};

}  // namespace jsa::cpu::JSA_ISA

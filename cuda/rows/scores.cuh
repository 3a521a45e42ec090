// The masking and the score program, for one token's pairs under one query head.
#pragma once

#include "common/pair_rules.h"
#include "cuda/device/program.cuh"

namespace jsa::cuda::rows {

template <typename Subwarp, Axis kOwn>
class RowScores {
  using Real = typename Subwarp::Real;

 public:
  struct Item {
    int token;  // on the other axis; -1 if the pair is not kept
    int place;
  };

  RowScores() = default;
  JSA_DEVICE RowScores(const Problem& p, const Tables& tables, int batch, int head, int own)
      : tables_(&tables),
        rules_(p, batch, head, own),
        head_(HeadScores<Real>::of(p, tables, batch, head)) {}

  JSA_DEVICE Real scale(const Problem& p) const {
    return Program::kIsCompiled ? head_.scale : Real(p.scale);
  }

  JSA_DEVICE Item look_up(const Problem& p, typename Subwarp::Pair listed) const {
    const Item item{rules_.look_up(p, listed.token), static_cast<int>(listed.place)};
    return {Program::keeps(pair(item)) ? item.token : -1, item.place};
  }

  JSA_DEVICE Real logit(const Problem& p, const Item& item, Real product) const {
    return op::product(Program::in_units(pair(item), product, scale(p)), Program::unit(scale(p)));
  }

  JSA_DEVICE bool survives(const Item& item) const { return Program::survives(pair(item)); }

  // From the logit's gradient to the score's. It also adds to the program's sums; those indexed by
  // the owned token accumulate in registers until `finish_sums`.
  JSA_DEVICE Real pull_back(const Problem& p, const Item& item, Real product, Real d_logit) {
    Real terms[greater(Program::kSums, 1)];
    const Real d_score = Program::derivative(pair(item), product, scale(p), d_logit, terms);
    take_terms(p, item, product, terms);
    return d_score;
  }

  JSA_DEVICE void take_terms(const Problem& p, const Item& item, Real product, const Real* terms) {
    JSA_UNROLL
    for (int n = 0; kOwn == kSummedBy && n < Program::kSums; ++n) {
      if (item.token < 0 || !Subwarp::leads_pair() || terms[n] == 0) continue;
      if (is_by_own(n)) {
        own_sums_[n] += terms[n];
      } else {
        Program::add(n, pair(item), terms[n], product, scale(p));
      }
    }
  }

  // All lanes of the warp must call this.
  JSA_DEVICE void finish_sums() const {
    JSA_UNROLL
    for (int n = 0; kOwn == kSummedBy && n < Program::kSums; ++n) {
      if (!is_by_own(n)) continue;
      const Real total = Subwarp::over_pairs(own_sums_[n], [](Real a, Real b) { return a + b; });
      if (Subwarp::member() == 0 && total != 0) Program::add(n, pair({0, 0}), total);
    }
  }

  // A dropped pair gets token 0, so that the program's loads stay in bounds.
  JSA_DEVICE Pair pair(const Item& item) const {
    const int token = greater(item.token, 0);
    return {*tables_, head_.matrices, rules_.query(token), rules_.key(token), item.place};
  }

 private:
  JSA_DEVICE static constexpr bool is_by_own(int sum) {
    return Program::along(sum) == (kOwn == Axis::kQuery ? Along::kQuery : Along::kKey);
  }

  const Tables* tables_;
  PairRules<kOwn, !Subwarp::kIsPlain> rules_;
  HeadScores<Real> head_;
  Real own_sums_[greater(Program::kSums, 1)] = {};
};

}  // namespace jsa::cuda::rows

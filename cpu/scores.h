// From products to logits and back, for a panel of a tile or a batch of a row's pairs.
#pragma once

#include "common/scores.h"
#include "cpu/interpreter.h"

namespace jsa::cpu::JSA_ISA {

// What a panel gives the interpreter at once: a few rows, so that its registers stay in L1.
constexpr int kPairsAtOnce = 512;

// Entries are [streamed token, lane].
template <typename Real, Axis kOwn>
struct PanelPairs {
  Origin at;
  int count;  // of entries

  void fill(const Interpreter& interpreter, int stages, int first, int chunk) const {
    constexpr bool kOwnsQueries = kOwn == Axis::kQuery;
    const int first_own = at.own, first_streamed = at.streamed + first / kPanel<Real>;
    const auto fill_with = [&](Code leaf, auto place) {
      int32_t* __restrict const places = interpreter.leaf<int32_t>(leaf, stages);
      for (int row = 0; places && row < chunk / kPanel<Real>; ++row) {
        for (int lane = 0; lane < kPanel<Real>; ++lane)
          places[row * kPanel<Real> + lane] = place(row, lane);
      }
    };
    fill_with(kOwnsQueries ? Code::k_query : Code::k_key,
              [&](int, int lane) { return first_own + lane; });
    fill_with(kOwnsQueries ? Code::k_key : Code::k_query,
              [&](int row, int) { return first_streamed + row; });
  }
};

// `Pairs` says which query and key each entry is of. Arrays are aligned and padded to vectors.
template <typename Real, typename Pairs>
class PairScores {
 public:
  // `may_drop` is false where the masking is known to keep all pairs.
  PairScores(const Problem& p, Interpreter& interpreter, const Pairs& pairs, bool may_drop)
      : interpreter_(interpreter),
        pairs_(pairs),
        scale_(scale_of<Real>(p, pairs.at.batch)),
        may_drop_(may_drop && p.masking.by_program) {}

  // Leaves the scores in `saved`, for `pull_back`. The scale is a pass of its own: fused with the
  // softmax's subtraction, it would not cancel against a large maximum.
  void to_logits(Real* entries, Real* saved = nullptr) const {
    for (int i = 0; i < pairs_.count; i += kLanes<Real>) vector_at(entries + i) *= scale_;
    if (!interpreter_) return;
    if (saved && interpreter_.leaf<Real>(Code::k_score, kDerivative))
      memcpy(saved, entries, pairs_.count * sizeof(Real));
    if (!may_drop_ && interpreter_.is_leaf(outputs().logit, Code::k_score)) return;
    for_each_chunk(
        kLogit | (may_drop_ ? kKeeps : 0), entries, nullptr, false, [&](int first, int count) {
          memcpy(entries + first, interpreter_.values<Real>(outputs().logit), count * sizeof(Real));
          if (may_drop_) keep(entries + first, outputs().keeps, count, 1, -kInfinity);
        });
  }

  // Clears what dropout drops, and multiplies the rest.
  void drop_out(Real* entries, Real factor = 1) const {
    if (!interpreter_ || outputs().survives < 0) return;
    for_each_chunk(kSurvives, nullptr, nullptr, false, [&](int first, int count) {
      keep(entries + first, outputs().survives, count, factor, 0);
    });
  }

  // From the logits' gradient to the scores'.
  void pull_back(const Real* saved, Real* __restrict gradient, const Real* weights,
                 bool adds_sums) const {
    if (!interpreter_) return;
    // The lse of a query that keeps nothing may get a cotangent of NaN.
    for (int i = 0; i < pairs_.count; ++i) gradient[i] = weights[i] == 0 ? 0 : gradient[i];
    const bool is_same = interpreter_.is_leaf(outputs().derivative, Code::k_direction);
    if (is_same && !(adds_sums && interpreter_.has_sums())) return;
    for_each_chunk(kDerivative, saved, gradient, adds_sums, [&](int first, int count) {
      const Real* const result = interpreter_.values<Real>(outputs().derivative);
      if (!is_same) memcpy(gradient + first, result, count * sizeof(Real));
    });
  }

 private:
  const ScoreProgram::Outputs& outputs() const { return interpreter_.outputs(); }

  // Runs those Stages, and then `visit(first, count)`.
  template <typename Visit>
  void for_each_chunk(int stages, const Real* scores, const Real* direction, bool adds_sums,
                      Visit visit) const {
    for (int first = 0; first < pairs_.count; first += kPairsAtOnce) {
      const int count = lesser(pairs_.count - first, kPairsAtOnce);
      const auto copy = [&](Code leaf, const Real* source) {
        Real* const target = interpreter_.leaf<Real>(leaf, stages);
        if (source && target) memcpy(target, source + first, count * sizeof(Real));
      };
      copy(Code::k_score, scores), copy(Code::k_direction, direction);
      pairs_.fill(interpreter_, stages, first, count);
      interpreter_.run(stages, pairs_.at.batch, pairs_.at.head, count, adds_sums);
      visit(first, count);
    }
  }

  void keep(Real* __restrict entries, int64_t flags, int count, Real factor, Real stand_in) const {
    const int32_t* const kept = interpreter_.values<int32_t>(flags);
    for (int i = 0; i < count; ++i) {
      const Real entry = entries[i] * factor;
      entries[i] = kept[i] ? entry : stand_in;
    }
  }

  Interpreter& interpreter_;
  const Pairs pairs_;
  const Real scale_;
  const bool may_drop_;
};

template <typename Real, Axis kOwn>
using PanelScores = PairScores<Real, PanelPairs<Real, kOwn>>;

}  // namespace jsa::cpu::JSA_ISA

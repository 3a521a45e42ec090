// From products to logits and back, for a panel of a tile or a batch of a row's pairs.
#pragma once

#include "common/scores.h"
#include "cpu/interpreter.h"

namespace jsa::cpu::JSA_ISA {

// The interpreter takes a few rows of a panel at a time, so that its registers stay in L1.
constexpr int kPairsAtOnce = 512;

// Tells a program the query and key of each entry of a panel, [streamed token, lane].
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

  // Leaves the scores in `saved`, for the derivatives. The scale is a pass of its own: fused with
  // the softmax's subtraction, it would not cancel against a large maximum.
  void to_logits(Real* entries, Real* saved = nullptr) const {
    scale_and_save(entries, saved, Code::k_score, kDerivative | kSecondOrder);
    if (!interpreter_) return;
    if (!may_drop_ && interpreter_.is_leaf(outputs().logit, Code::k_score)) return;
    for_each_chunk(kLogit | (may_drop_ ? kKeeps : 0), {entries}, false, [&](int first, int count) {
      take(entries + first, outputs().logit, count);
      if (may_drop_) keep(entries + first, outputs().keeps, count, 1, -kInfinity);
    });
  }

  // Clears what dropout drops, and multiplies the rest by `factor`.
  void drop_out(Real* entries, Real factor = 1) const {
    if (!interpreter_ || outputs().survives < 0) return;
    for_each_chunk(kSurvives, {}, false, [&](int first, int count) {
      keep(entries + first, outputs().survives, count, factor, 0);
    });
  }

  // The program's VJP: turns the logits' gradient into the scores'.
  void pull_back(const Real* saved, Real* __restrict gradient, const Real* weights,
                 bool adds_sums) const {
    if (!interpreter_) return;
    // The lse of a query that keeps nothing may get a cotangent of NaN.
    for (int i = 0; i < pairs_.count; ++i) gradient[i] = weights[i] == 0 ? 0 : gradient[i];
    const bool is_same = interpreter_.is_leaf(outputs().derivative, Code::k_direction);
    if (is_same && !(adds_sums && interpreter_.has_sums())) return;
    for_each_chunk(kDerivative, {saved, gradient}, adds_sums, [&](int first, int count) {
      if (!is_same) take(gradient + first, outputs().derivative, count);
    });
  }

  // Turns the products' tangent into the logits', and leaves the scores' in `saved_tangent`.
  void push_forward(const Real* saved, Real* tangent, Real* saved_tangent) const {
    scale_and_save(tangent, saved_tangent, Code::k_direction, kSecondOrder);
    if (!interpreter_ || interpreter_.is_leaf(outputs().derivative, Code::k_direction)) return;
    for_each_chunk(kDerivative, {saved, tangent}, false, [&](int first, int count) {
      take(tangent + first, outputs().derivative, count);
    });
  }

  // The JVP of `pull_back`: also turns the tangent of the logits' gradient into the scores'.
  void pull_back_tangent(const Real* saved, const Real* saved_tangent, Real* gradient,
                         Real* tangent, bool adds_sums) const {
    if (!interpreter_) return;
    const bool is_same =
        interpreter_.is_leaf(outputs().gradient, Code::k_cotangent) &&
        interpreter_.is_leaf(outputs().gradient_tangent, Code::k_cotangent_tangent);
    if (is_same && !(adds_sums && interpreter_.has_sums())) return;
    const Leaves leaves{saved, saved_tangent, gradient, tangent};
    for_each_chunk(kSecondOrder, leaves, adds_sums, [&](int first, int count) {
      if (is_same) return;
      take(gradient + first, outputs().gradient, count);
      take(tangent + first, outputs().gradient_tangent, count);
    });
  }

 private:
  struct Leaves {
    const Real *score = nullptr, *direction = nullptr;
    const Real *cotangent = nullptr, *cotangent_tangent = nullptr;
  };

  // The copy is made only if `stages` of the program read `leaf`.
  void scale_and_save(Real* entries, Real* copy, Code leaf, int stages) const {
    for (int i = 0; i < pairs_.count; i += kLanes<Real>) vector_at(entries + i) *= scale_;
    if (interpreter_ && copy && interpreter_.leaf<Real>(leaf, stages))
      memcpy(copy, entries, pairs_.count * sizeof(Real));
  }

  void take(Real* entries, int64_t output, int count) const {
    memcpy(entries, interpreter_.values<Real>(output), count * sizeof(Real));
  }

  const ScoreProgram::Outputs& outputs() const { return interpreter_.outputs(); }

  // Runs `stages` of the program on each chunk of entries, and then calls `visit(first, count)`.
  template <typename Visit>
  void for_each_chunk(int stages, const Leaves& leaves, bool adds_sums, Visit visit) const {
    for (int first = 0; first < pairs_.count; first += kPairsAtOnce) {
      const int count = lesser(pairs_.count - first, kPairsAtOnce);
      const auto copy = [&](Code leaf, const Real* source) {
        Real* const target = interpreter_.leaf<Real>(leaf, stages);
        if (source && target) memcpy(target, source + first, count * sizeof(Real));
      };
      copy(Code::k_score, leaves.score), copy(Code::k_direction, leaves.direction);
      copy(Code::k_cotangent, leaves.cotangent);
      copy(Code::k_cotangent_tangent, leaves.cotangent_tangent);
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

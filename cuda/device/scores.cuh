// The score program on one step's fragment, between its first product and its softmax.
#pragma once

#include "cuda/device/fragment_sums.cuh"
#include "cuda/device/kept.cuh"
#include "cuda/device/saved_softmax.cuh"

namespace jsa::cuda {

// Maps the entries of a tile's fragment to their (query, key) pairs.
template <typename Real, Axis kOwn, int kColumns>
class TilePairs {
 public:
  static constexpr bool kInOrder = true, kCarriesSums = false, kMakesKeys = kOwn == Axis::kKey;

  JSA_DEVICE TilePairs(const Problem& p, const Tables& tables, const HeadScores<Real>& head,
                       Origin at)
      : tables_(tables), head_(head) {
    if constexpr (Program::kIsCompiled) {
      // Keeps table reads in bounds: the dummy step of an item with no tiles starts past the end.
      const int places = (kOwn == Axis::kQuery ? p.key : p.query).places();
      first_streamed_ = lesser(at.streamed, (places - 1 | kTile - 1) + 1 - kColumns);
      first_own_ = at.own;
      own_ = at.own + fragment_row(0), streamed_ = first_streamed_ + fragment_column(0);
    }
  }

  JSA_DEVICE Real scale() const { return head_.scale; }

  JSA_DEVICE Pair at(int entry) const {
    const int step = entry / 4 * 8 + entry % 2;
    Pair found = pair(own_ + 8 * half_of(entry), streamed_ + step, step);
    found.diagonal = (kOwn == Axis::kQuery ? 1 : -1) * (8 * half_of(entry) - step);
    return found;
  }

  JSA_DEVICE Pair in_own_row(int half, int column) const {
    return pair(own_ + 8 * half, first_streamed_ + column, -1);
  }

  JSA_DEVICE Pair in_first_row(int column) const {
    return pair(first_own_, first_streamed_ + column, -1);
  }

 private:
  JSA_DEVICE Pair pair(int own, int streamed, int step) const {
    if (kOwn == Axis::kQuery) return {tables_, head_.matrices, own, streamed, 0, -1, step};
    return {tables_, head_.matrices, streamed, own, 0, step, -1};
  }

  const Tables& tables_;
  const HeadScores<Real> head_;
  int first_own_, first_streamed_, own_, streamed_;
};

// T is the inputs' type. `Pairs` is TilePairs or its gathered counterpart. Its kInOrder says that
// rows and columns are both consecutive places, and kMakesKeys that this pass makes dK and dV.
// With kCarriesSums, it may keep the terms by pair for a later step: see mma/short_backward.cuh.
template <typename T, Axis kOwn, int kColumns,
          typename Pairs = TilePairs<RealOf<T>, kOwn, kColumns>>
class StepScores {
  using Real = RealOf<T>;
  using Fragment = Real[kColumns / 2];
  using Values = QueryValues<kOwn, Real, kColumns / 2>;
  using Kept = KeptEntries<kColumns>;
  using Sums = FragmentSums<Real, kOwn, kColumns, Pairs>;
  static constexpr bool kMakesSums = Program::kOnlyMeasures || Pairs::kMakesKeys;

 public:
  static constexpr bool kScatters = kOwn == Axis::kQuery && Pairs::kMakesKeys;

  // Computes the dropout mask. Construct it while an MMA runs, to hide that work.
  JSA_DEVICE explicit StepScores(const Pairs& pairs) : pairs_(pairs) {
    if (Program::kSurvives)
      survivors_.narrow([&](int i) { return Program::survives(pairs_.at(i)); });
  }

  JSA_DEVICE Real scale() const { return pairs_.scale(); }

  JSA_DEVICE Pair pair(int entry) const { return pairs_.at(entry); }
  JSA_DEVICE Sums sums(bool adds) const { return {pairs_, adds}; }

  // Drops the pairs that the program's `keeps` rejects. Only partial tiles and blocks need it.
  JSA_DEVICE void narrow(Kept& kept) const {
    if (Program::kKeeps) kept.narrow([&](int i) { return Program::keeps(pairs_.at(i)); });
  }

  // Applies the program in place, and returns `unit`: a logit is an entry times that.
  // `amend(pair, entry)` may attach a table's entry that is already loaded.
  template <typename Amend>
  JSA_DEVICE Real to_logits(Fragment& products, const Amend& amend) const {
    JSA_UNROLL
    for (int i = 0; Program::kChangesScores && i < kColumns / 2; ++i)
      products[i] = Program::in_units(amend(pairs_.at(i), i), products[i], scale());
    return Program::unit(scale());
  }

  JSA_DEVICE Real to_logits(Fragment& products) const {
    return to_logits(products, [](const Pair& pair, int) { return pair; });
  }

  // Turns the products' tangent into the logits'. Call it before `to_logits` overwrites them.
  JSA_DEVICE void push_forward(const Fragment& products, Fragment& tangent) const {
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      tangent[i] = Program::derivative(pairs_.at(i), products[i], scale(), tangent[i] * scale(),
                                       static_cast<Real*>(nullptr));
    }
  }

  JSA_DEVICE void drop_out(Fragment& weights) const {
    if (Program::kSurvives) survivors_.drop_others(weights, 0);
  }

  JSA_DEVICE void drop_out(uint32_t (&packed)[kColumns / 4]) const {
    if (Program::kSurvives) survivors_.clear_others(packed);
  }

  // The softmax's backward step: `products` become P after dropout, and `gradient` goes from dP to
  // dS. `shift`, `delta` and `large` start at the fragment's first query; `large` is null if no row
  // is large. Where several warps form the same fragment, only one `adds` to the program's sums.
  JSA_DEVICE void pull_back(const Problem& p, Fragment& products, Fragment& gradient,
                            const Kept& kept, bool partial, const Real* shift, const Real* delta,
                            const Statistics<Real>* large, bool adds) const {
    if constexpr (Program::kIsAdditive) {
      to_weights(products, to_logits(products), kept, partial, Values(shift), large);
      to_gradient(p, products, gradient, Values(delta), adds);
    } else {
      center(p, gradient, Values(delta));
      Sums sums(pairs_, adds);
      if (Program::kIsLong || __builtin_expect(large != nullptr, false)) {
        weigh</*kHasLarge=*/true>(products, gradient, kept, Values(shift), large, sums);
      } else {
        weigh</*kHasLarge=*/false>(products, gradient, kept, Values(shift), large, sums);
      }
      finish(products, sums);
    }
  }

  // For an additive program, `pull_back` is `to_logits`, `to_weights` and `to_gradient`. Only the
  // last needs dP, so that product can run during the first two.
  JSA_DEVICE static void to_weights(Fragment& logits, Real unit, const Kept& kept, bool partial,
                                    const Values& shift, const Statistics<Real>* large) {
    if (partial) kept.drop_others(logits);
    if (__builtin_expect(large != nullptr, false)) shift_large_rows<T, kOwn>(logits, unit, large);
    recompute_weights<T>(logits, unit, shift);
  }

  JSA_DEVICE void to_gradient(const Problem& p, Fragment& weights, Fragment& gradient,
                              const Values& delta, bool adds, RowSums<Real>* rows = nullptr) const {
    center(p, gradient, delta);
    Sums sums(pairs_, adds);
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i)
      gradient[i] = derive(i, 0, weights[i], gradient[i], sums);
    finish(weights, sums, rows);
  }

  // `pull_back` with the per-query arrays read from the workspace, from `first_row` on.
  JSA_DEVICE void pull_back(const Problem& p, Fragment& products, Fragment& gradient,
                            const Kept& kept, bool partial, const Workspace& workspace,
                            int64_t first_row, bool adds) const {
    const Real* const shift = static_cast<Real*>(workspace.shift) + first_row;
    pull_back(p, products, gradient, kept, partial, shift,
              static_cast<Real*>(workspace.delta) + first_row,
              large_rows<kOwn, kColumns / 2>(shift, workspace, first_row), adds);
  }

 private:
  JSA_DEVICE void center(const Problem& p, Fragment& gradient, const Values& delta) const {
    if (Program::kIgnoresValues) clear(gradient);
    drop_out(gradient);
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i)
      gradient[i] = fma(gradient[i], boost_of<Real>(p), -delta[i]);
  }

  // One entry of dS, from `centered` = dP - delta. It also hands the entry's terms to `sums`.
  JSA_DEVICE Real derive(int entry, Real product, Real weight, Real centered, Sums& sums) const {
    // Gathered keys that key_mask excludes are not cleared, and may hold NaN.
    constexpr bool kMaySpread = !Pairs::kInOrder && (Program::kSums || !Program::kIsAdditive);
    const Real d_logit = kMaySpread && weight == 0 ? 0 : weight * centered;
    Real terms[greater(Program::kSums, 1)];
    const Real d_score = Program::derivative(pairs_.at(entry), product, scale(), d_logit, terms);
    if (kMakesSums) sums.take(entry, product, terms);
    return d_score;
  }

  JSA_DEVICE void finish(Fragment& weights, Sums& sums, RowSums<Real>* rows = nullptr) const {
    if (kMakesSums) sums.finish(rows);
    if (Pairs::kMakesKeys) drop_out(weights);
  }

  // `pull_back` for a program that is not additive. It goes an entry at a time, so that values
  // common to the logit and its derivative do not stay in registers for the whole fragment.
  template <bool kHasLarge>
  JSA_DEVICE void weigh(Fragment& products, Fragment& gradient, const Kept& kept,
                        const Values& shift, const Statistics<Real>* large, Sums& sums) const {
    const Real unit = Program::unit(scale());
    const Statistics<Real>* const own = large + query_of<kOwn>(0);
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      Real logit = Program::in_units(pairs_.at(i), products[i], scale());
      logit = kept.has(i) ? logit : -INFINITY;
      if (kHasLarge)
        logit = shifted_if_large<T>(logit, unit,
                                    large ? own[queries_past_first<kOwn>(i)] : Statistics<Real>{});
      const Real weight = Base<T>::power(fma(logit, unit * Base<T>::kPerLogit, -shift[i]));
      gradient[i] = derive(i, products[i], weight, gradient[i], sums);
      products[i] = weight;
    }
  }

  const Pairs pairs_;
  Kept survivors_;
};

}  // namespace jsa::cuda

// sddmm, softmax and spmm, a token at a time.
#pragma once

#include "cpu/gather.h"

namespace jsa::cpu::JSA_ISA {

template <typename T, StepKind kKind>
class Steps {
  using Real = typename T::Real;
  using Rows = HeadRows<Real>;
  using Pair = RowWalk<>::Pair;

 public:
  static RowOwners owners(const StepParams& p) { return {p.batch, 1, p.lists.padded_tokens()}; }

  Steps(const StepParams& p, Arena& arena) : own_(arena.take<Real>(p.second.width)) {}

  void run(const StepParams& p, RowOrigin owner) {
    if constexpr (kKind == StepKind::kSddmm) sddmm(p, owner);
    if constexpr (kKind == StepKind::kSpmm) spmm(p, owner);
    if constexpr (kKind == StepKind::kSoftmax) softmax(p, owner);
    if constexpr (kKind == StepKind::kSoftmaxTangent) softmax_tangent(p, owner);
  }

 private:
  void sddmm(const StepParams& p, RowOrigin owner) {
    const Rows others(p.dtype, p.second, owner.batch, 0);
    if (owner.token < p.first.tokens)
      Rows(p.dtype, p.first, owner.batch, 0).load(own_, owner.token);
    write_values(
        p, owner, [&](Pair pair) { return others.prefetch(pair.token), true; },
        [&] {
          std::memset(numbers_, 0, sizeof(numbers_));
          others.add_dots(numbers_, own_, batch_.tokens, batch_.count);
        });
  }

  void spmm(const StepParams& p, RowOrigin owner) {
    if (owner.token >= p.result.tokens) return;
    const Rows others(p.dtype, p.second, owner.batch, 0);
    const T* const values = p.first.row<T>(owner.batch, 0, 0);
    std::memset(own_, 0, p.second.width * sizeof(Real));
    const auto take = [&](Pair pair) {
      return pair.token >= 0 && (others.prefetch(pair.token), true);
    };
    batch_.for_each(walk(p, owner), owner.token, take, [&] {
      for (int e = 0; e < batch_.count; ++e) numbers_[e] = values[batch_.places[e]].widen();
      others.add_weighted(own_, numbers_, batch_.tokens, batch_.count);
    });
    Rows(p.dtype, p.result, owner.batch, 0).store(own_, owner.token, 1);
  }

  void softmax(const StepParams& p, RowOrigin owner) {
    const T* const values = p.first.row<T>(owner.batch, 0, 0);
    const Real sign = p.scale < 0 ? -1 : 1, scale = sign * p.scale;
    const auto is_live = [&](Pair pair) {
      return pair.token >= 0 && values[pair.place].widen() != -kInfinity;
    };
    const auto score = [&](int e) { return sign * values[batch_.places[e]].widen(); };
    Real top = kLowest<Real>;
    const auto weigh = [&] {
      for (int e = 0; e < batch_.count; ++e) numbers_[e] = (score(e) - top) * scale;
      for (int e = 0; e < batch_.count; e += kLanes<Real>)
        vector_at(numbers_ + e) = exponential<Real>(vector_at(numbers_ + e));
    };

    double total = 0;
    batch_.for_each(walk(p, owner), owner.token, is_live, [&] {
      const Real before = top;
      for (int e = 0; e < batch_.count; ++e) top = greater(top, score(e));
      if (total != 0 && top != before) total *= __builtin_exp((before - top) * scale);
      weigh();
      for (int e = 0; e < batch_.count; ++e) total += numbers_[e];
    });
    write_values(p, owner, is_live, [&] {
      weigh();
      for (int e = 0; e < batch_.count; ++e) numbers_[e] /= Real(total);
    });
  }

  void softmax_tangent(const StepParams& p, RowOrigin owner) {
    const T* const weights = p.first.row<T>(owner.batch, 0, 0);
    const T* const directions = p.second.row<T>(owner.batch, 0, 0);
    const auto is_live = [&](Pair pair) {
      return pair.token >= 0 && weights[pair.place].widen() != 0;
    };
    const auto at = [&](const T* values, int e) { return values[batch_.places[e]].widen(); };
    double mean = 0;
    batch_.for_each(walk(p, owner), owner.token, is_live, [&] {
      for (int e = 0; e < batch_.count; ++e) mean += at(weights, e) * at(directions, e);
    });
    write_values(p, owner, is_live, [&] {
      for (int e = 0; e < batch_.count; ++e) {
        numbers_[e] = Real(p.scale) * at(weights, e) * (at(directions, e) - Real(mean));
      }
    });
  }

  static RowWalk<> walk(const StepParams& p, RowOrigin owner) {
    return {p.lists, p.lists.batch(owner.batch)};
  }

  // `compute` fills numbers_ for a batch of the kept pairs that `is_live`. All else becomes zero.
  template <typename IsLive, typename Compute>
  void write_values(const StepParams& p, RowOrigin owner, IsLive is_live, Compute compute) {
    T* const result = p.result.result_row<T>(owner.batch, 0, 0);
    const auto take = [&](Pair pair) {
      if (pair.token >= 0 && is_live(pair)) return true;
      result[pair.place] = T{};
      return false;
    };
    batch_.for_each(walk(p, owner), owner.token, take, [&] {
      compute();
      for (int e = 0; e < batch_.count; ++e) result[batch_.places[e]] = T::round(numbers_[e]);
    });
    if (owner.token == 0)
      walk(p, owner).for_each_uncovered(0, 1, [&](int64_t place) { result[place] = T{}; });
  }

  Real* own_;
  Batch batch_;
  alignas(kScratchAlignment) Real numbers_[Batch::kCapacity] = {};
};

}  // namespace jsa::cpu::JSA_ISA

// sddmm, softmax and spmm, a line at a time.
#pragma once

#include "cpu/gather.h"

namespace jsa::cpu::JSA_ISA {

template <typename T>
class Steps {
  using Real = typename T::Real;
  using Rows = Gather<T>;
  using Head = typename Rows::Head;
  using Pair = RowWalk<>::Pair;

  struct Lines {
    static int tokens(const StepParams& p) { return p.lists.padded_tokens(); }
    static int heads(const StepParams&) { return 1; }
  };

 public:
  static Tasks<StepParams> tasks(const StepParams& p, StepKind kind) {
    if (kind == StepKind::kSddmm) return line_tasks<Steps, StepParams, Lines, &Steps::sddmm>(p);
    if (kind == StepKind::kSpmm) return line_tasks<Steps, StepParams, Lines, &Steps::spmm>(p);
    if (kind == StepKind::kSoftmax) return line_tasks<Steps, StepParams, Lines, &Steps::softmax>(p);
    return line_tasks<Steps, StepParams, Lines, &Steps::softmax_tangent>(p);
  }

  Steps(const StepParams& p, Arena& arena)
      : own_(arena.take<Real>(p.second.width)), rows_(arena, p.second.width) {}

 private:
  void sddmm(const StepParams& p, RowOrigin line) {
    const Head others(p.second, line.batch, 0);
    if (line.token < p.first.tokens) Rows::load(own_, p.first, line);
    write_values(
        p, line, [&](Pair pair) { return others.prefetch(pair.token), true; },
        [&] { rows_.dot(numbers_, own_, others); });
  }

  void spmm(const StepParams& p, RowOrigin line) {
    if (line.token >= p.result.tokens) return;
    const Head others(p.second, line.batch, 0);
    const T* const values = p.first.row<T>(line.batch, 0, 0);
    std::memset(own_, 0, others.width * sizeof(Real));
    const auto take = [&](Pair pair) {
      return pair.token >= 0 && (others.prefetch(pair.token), true);
    };
    rows_.for_each_batch(walk(p, line), line.token, take, [&] {
      for (int e = 0; e < rows_.count(); ++e) numbers_[e] = values[rows_.place(e)].widen();
      rows_.add_weighted(own_, numbers_, others);
    });
    Rows::store(p.result, line, own_, 1);
  }

  void softmax(const StepParams& p, RowOrigin line) {
    const T* const values = p.first.row<T>(line.batch, 0, 0);
    const Real sign = p.scale < 0 ? -1 : 1, scale = sign * p.scale;
    const auto is_live = [&](Pair pair) {
      return pair.token >= 0 && values[pair.place].widen() != -kInfinity;
    };
    const auto score = [&](int e) { return sign * values[rows_.place(e)].widen(); };
    Real top = kLowest<Real>;
    const auto weigh = [&] {
      for (int e = 0; e < rows_.count(); ++e) numbers_[e] = (score(e) - top) * scale;
      rows_.exponentiate(numbers_);
    };

    double total = 0;
    rows_.for_each_batch(walk(p, line), line.token, is_live, [&] {
      const Real before = top;
      for (int e = 0; e < rows_.count(); ++e) top = greater(top, score(e));
      if (total != 0 && top != before) total *= __builtin_exp((before - top) * scale);
      weigh();
      for (int e = 0; e < rows_.count(); ++e) total += numbers_[e];
    });
    write_values(p, line, is_live, [&] {
      weigh();
      for (int e = 0; e < rows_.count(); ++e) numbers_[e] /= Real(total);
    });
  }

  void softmax_tangent(const StepParams& p, RowOrigin line) {
    const T* const weights = p.first.row<T>(line.batch, 0, 0);
    const T* const directions = p.second.row<T>(line.batch, 0, 0);
    const auto is_live = [&](Pair pair) {
      return pair.token >= 0 && weights[pair.place].widen() != 0;
    };
    const auto at = [&](const T* values, int e) { return values[rows_.place(e)].widen(); };
    double mean = 0;
    rows_.for_each_batch(walk(p, line), line.token, is_live, [&] {
      for (int e = 0; e < rows_.count(); ++e) mean += at(weights, e) * at(directions, e);
    });
    write_values(p, line, is_live, [&] {
      for (int e = 0; e < rows_.count(); ++e) {
        numbers_[e] = Real(p.scale) * at(weights, e) * (at(directions, e) - Real(mean));
      }
    });
  }

  static RowWalk<> walk(const StepParams& p, RowOrigin line) {
    return {p.lists, p.lists.batch(line.batch)};
  }

  // `compute` fills numbers_ for a batch of the kept pairs that `is_live`. All else becomes zero.
  template <typename IsLive, typename Compute>
  void write_values(const StepParams& p, RowOrigin line, IsLive is_live, Compute compute) {
    T* const result = p.result.result_row<T>(line.batch, 0, 0);
    const auto take = [&](Pair pair) {
      if (pair.token >= 0 && is_live(pair)) return true;
      result[pair.place] = T{};
      return false;
    };
    rows_.for_each_batch(walk(p, line), line.token, take, [&] {
      compute();
      for (int e = 0; e < rows_.count(); ++e) result[rows_.place(e)] = T::round(numbers_[e]);
    });
    if (line.token == 0)
      walk(p, line).for_each_uncovered(0, 1, [&](int64_t place) { result[place] = T{}; });
  }

  Real* own_;
  Rows rows_;
  alignas(kScratchAlignment) Real numbers_[Rows::kBatch] = {};
};

}  // namespace jsa::cpu::JSA_ISA

// What the row engine's passes share: a token gathers the rows that it is paired with, in batches.
#pragma once

#include "common/row_walk.h"
#include "cpu/packing.h"

namespace jsa::cpu::JSA_ISA {

struct RowOrigin {
  int batch, token, head;
};

constexpr int kLinesPerTask = 64;

// Tasks that call `kLine` of an Engine for each token of each head. `Lines::tokens(p)` and
// `Lines::heads(p)` count those.
template <typename Engine, typename Params, typename Lines,
          void (Engine::*kLine)(const Params&, RowOrigin)>
Tasks<Params> line_tasks(const Params& p) {
  Arena arena;
  Engine{p, arena};
  return {int64_t{p.batch} * Lines::heads(p) * ceil_div(Lines::tokens(p), kLinesPerTask),
          arena.used(), [](const Params& p, int64_t task, void* scratch) {
            Arena arena(scratch);
            Engine engine(p, arena);
            const int heads = Lines::heads(p), per_head = ceil_div(Lines::tokens(p), kLinesPerTask);
            const int head = task / per_head % heads, batch = task / per_head / heads;
            const int first = task % per_head * kLinesPerTask;
            for (int line = first; line < lesser(first + kLinesPerTask, Lines::tokens(p)); ++line) {
              (engine.*kLine)(p, {batch, line, head});
            }
          }};
}

template <typename T>
class Gather {
  using Real = typename T::Real;

 public:
  static constexpr int kBatch = 32;

  // One head's rows of a tensor.
  struct Head {
    const T* start;
    int64_t stride;
    int width;

    Head(const Tensor& t, int batch, int head)
        : start(t.row<T>(batch, 0, head)), stride(t.token_stride()), width(t.width) {}
    void prefetch(int token) const { prefetch_row((*this)[token], width); }
    const T* operator[](int token) const { return start + token * stride; }
  };

  Gather(Arena& arena, int width) : part_(arena.take<Real>(width)) {}

  int count() const { return count_; }
  int token(int e) const { return tokens_[e]; }
  int64_t place(int e) const { return places_[e]; }

  // Collects the pairs of `line` that `take(pair)` accepts, and may renumber, and calls `visit` on
  // each batch.
  template <typename Take, typename Visit>
  void for_each_batch(const RowWalk<>& walk, int line, Take take, Visit visit) {
    const PairRange range = walk.pairs(line);
    for (int number = range.begin; number < range.end;) {
      int count = 0;
      for (; count < kBatch && number < range.end; ++number) {
        RowWalk<>::Pair pair = walk.pair(line, number);
        if (take(pair)) tokens_[count] = pair.token, places_[count++] = pair.place;
      }
      if ((count_ = count)) visit();
    }
  }

  void exponentiate(Real* exponents) const {
    for (int e = 0; e < count_; e += kLanes<Real>) {
      vector_at(exponents + e) = power_of_two<Real>(vector_at(exponents + e) * Real(kLog2E));
    }
  }

  JSA_INLINE static Vector<Real> widen_vector(const T* source) {
    Real wide[kLanes<Real>];
    for (int i = 0; i < kLanes<Real>; ++i) wide[i] = source[i].widen();
    Vector<Real> result;
    std::memcpy(&result, wide, sizeof(result));
    return result;
  }

  JSA_INLINE static Real dot(const Real* own, const T* row, int width) {
    Vector<Real> sums = {};
    int column = 0;
    for (; column + kLanes<Real> <= width; column += kLanes<Real>) {
      sums += vector_at(own + column) * widen_vector(row + column);
    }
    Real sum = 0;
    _Pragma("omp simd reduction(+ : sum)")
    for (int i = 0; i < kLanes<Real>; ++i) sum += sums[i];
    for (; column < width; ++column) sum += own[column] * row[column].widen();
    return sum;
  }

  // One copy of the code, so that every pass sums a score in the same order.
  __attribute__((noinline)) void dot(Real* results, const Real* own, const Head& rows) const {
    for (int e = 0; e < count_; ++e) results[e] = dot(own, rows[tokens_[e]], rows.width);
  }

  // sums = sums * keep + the weighted rows, which are added up apart to limit a long row's error.
  void add_weighted(Real* sums, const Real* weights, const Head& rows, Real keep = 1) const {
    Real* __restrict part = part_;
    std::memset(part, 0, rows.width * sizeof(Real));
    for (int e = 0; e < count_; ++e) {
      const T* row = rows[tokens_[e]];
      const Real weight = weights[e];
      for (int column = 0; column < rows.width; ++column)
        part[column] += weight * row[column].widen();
    }
    for (int column = 0; column < rows.width; ++column)
      sums[column] = sums[column] * keep + part[column];
  }

  static void load(Real* __restrict target, const Tensor& tensor, RowOrigin origin) {
    const T* row = tensor.row<T>(origin.batch, origin.token, origin.head);
    for (int column = 0; column < tensor.width; ++column) target[column] = row[column].widen();
  }

  static void store(const Tensor& tensor, RowOrigin origin, const Real* sums, Real factor) {
    T* __restrict row = tensor.result_row<T>(origin.batch, origin.token, origin.head);
    for (int column = 0; column < tensor.width; ++column)
      row[column] = T::round(sums[column] * factor);
  }

 private:
  Real* part_;
  int count_ = 0;
  int tokens_[kBatch];
  int64_t places_[kBatch];
};

}  // namespace jsa::cpu::JSA_ISA

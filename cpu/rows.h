// The row engine: each token gathers the rows that its list names, a batch of them at a time.
// The backward pass runs by query and then by key, so that no two tasks add to the same gradient.
#pragma once

#include "common/row_walk.h"
#include "cpu/packing.h"

namespace jsa::cpu::JSA_ISA {

template <typename T>
class RowEngine {
  using Real = typename T::Real;
  static constexpr int kLinesPerTask = 64;
  static constexpr int kBatch = 32;

 public:
  static Tasks<RowParams> forward(const RowParams& p) {
    return tasks<RowParams, Axis::kQuery, &RowEngine::attend>(p);
  }

  static Tasks<RowBackwardParams> backward(const RowBackwardParams& p, Axis own) {
    return own == Axis::kQuery
               ? tasks<RowBackwardParams, Axis::kQuery, &RowEngine::query_gradient>(p)
               : tasks<RowBackwardParams, Axis::kKey, &RowEngine::key_gradients>(p);
  }

 private:
  template <typename Params, Axis kOwn, void (RowEngine::*kLine)(const Params&, TileOrigin)>
  static Tasks<Params> tasks(const Params& p) {
    Arena arena;
    RowEngine{p, arena};
    const Tensor& own = kOwn == Axis::kQuery ? p.query : p.key;
    return {int64_t{p.batch} * own.heads * ceil_div(own.tokens, kLinesPerTask), arena.used(),
            [](const Params& p, int64_t task, void* scratch) {
              Arena arena(scratch);
              RowEngine engine(p, arena);
              const Tensor& own = kOwn == Axis::kQuery ? p.query : p.key;
              const int per_head = ceil_div(own.tokens, kLinesPerTask);
              const int head = task / per_head % own.heads, batch = task / per_head / own.heads;
              const int first = task % per_head * kLinesPerTask;
              for (int line = first; line < lesser(first + kLinesPerTask, own.tokens); ++line) {
                (engine.*kLine)(p, {batch, line, head});
              }
            }};
  }

  RowEngine(const Problem& p, Arena& arena)
      : scale_(p.scale),
        own_(arena.take<Real>(p.key.width)),
        own_values_(arena.take<Real>(p.value.width)),
        sums_(arena.take<Real>(p.key.width)),
        value_sums_(arena.take<Real>(p.value.width)),
        part_(arena.take<Real>(greater(p.key.width, p.value.width))) {}

  // One head's rows of a tensor.
  struct Head {
    const T* start;
    int64_t stride;
    int width;

    Head(const Tensor& t, int batch, int head)
        : start(t.row<T>(batch, 0, head)), stride(t.token_stride()), width(t.width) {}
    const T* operator[](int token) const { return start + token * stride; }
  };

  void attend(const RowParams& p, TileOrigin query) {
    const Head keys(p.key, query.batch, p.key_head(query.head));
    const Head values(p.value, query.batch, p.key_head(query.head));
    load(own_, p.query, query);
    std::memset(value_sums_, 0, values.width * sizeof(Real));
    Real maximum = Simd<Real>::kLowest, total = 0;
    const RowWalk<Axis::kQuery> walk(p, p.by_query, query.batch, query.head);
    for_each_batch(walk, query.token, keys, values, [&] {
      dot(weights_, own_, keys);
      const Real before = maximum;
      for (int e = 0; e < count_; ++e) maximum = greater(maximum, weights_[e]);
      for (int e = 0; e < count_; ++e) weights_[e] = (weights_[e] - maximum) * scale_;
      exponentiate();
      const Real correction =
          power_of_two<Real>(splat((before - maximum) * scale_ * Real(kLog2E)))[0];
      Real sum = 0;
      for (int e = 0; e < count_; ++e) sum += weights_[e];
      total = total * correction + sum;
      add_weighted(value_sums_, weights_, values, correction);
    });
    store(p.out, query, value_sums_, total == 0 ? 0 : 1 / total);
    *p.lse.result_row<Real>(query.batch, query.token, query.head) =
        total == 0 ? -kInfinity : maximum * p.scale + __builtin_log(total);
  }

  void query_gradient(const RowBackwardParams& p, TileOrigin query) {
    const auto [batch, token, head] = query;
    const Head keys(p.key, batch, p.key_head(head)), values(p.value, batch, p.key_head(head));
    load(own_, p.query, query);
    load(own_values_, p.d_out, query);
    const Real lse = *p.lse.row<Real>(batch, token, head);
    const Real delta = dot(own_values_, p.out.row<T>(batch, token, head), values.width) -
                       *p.d_lse.row<Real>(batch, token, head);
    *p.delta.result_row<Real>(batch, token, head) = delta;

    std::memset(sums_, 0, keys.width * sizeof(Real));
    for_each_batch(RowWalk<Axis::kQuery>(p, p.by_query, batch, head), token, keys, values, [&] {
      pull_back_softmax(keys, values, [&](int) { return lse; }, [&](int) { return delta; });
      add_weighted(sums_, d_scores_, keys);
    });
    store(p.d_query, query, sums_, scale_);
  }

  void key_gradients(const RowBackwardParams& p, TileOrigin key) {
    load(own_, p.key, key);
    load(own_values_, p.value, key);
    std::memset(sums_, 0, p.key.width * sizeof(Real));
    std::memset(value_sums_, 0, p.value.width * sizeof(Real));
    const int group = p.query.heads / p.key.heads;
    for (int head = key.head * group; head < (key.head + 1) * group; ++head) {
      const Head queries(p.query, key.batch, head), d_out(p.d_out, key.batch, head);
      const auto of_query = [&](const Tensor& t) {
        return [start = t.row<Real>(key.batch, 0, head), stride = t.token_stride()](int query) {
          return start[query * stride];
        };
      };
      const RowWalk<Axis::kKey> walk(p, p.by_key, key.batch, head);
      for_each_batch(walk, key.token, queries, d_out, [&] {
        pull_back_softmax(queries, d_out, of_query(p.lse), of_query(p.delta));
        add_weighted(sums_, d_scores_, queries);
        add_weighted(value_sums_, weights_, d_out);
      });
    }
    store(p.d_key, key, sums_, scale_);
    store(p.d_value, key, value_sums_, 1);
  }

  // Fills tokens_ with kept entries, asks for their rows of `a` and `b`, and calls `visit`.
  template <typename Walk, typename Visit>
  void for_each_batch(const Walk& walk, int line, const Head& a, const Head& b, Visit visit) {
    const EntryRange range = walk.entries(line);
    for (int entry = range.begin; entry < range.end;) {
      for (count_ = 0; count_ < kBatch && entry < range.end; ++entry) {
        const int token = walk.other(line, entry);
        if (token < 0) continue;
        tokens_[count_++] = token;
        RowTile<T>::prefetch_row(a[token], a.width);
        RowTile<T>::prefetch_row(b[token], b.width);
      }
      if (count_) visit();
    }
  }

  template <typename Lse, typename Delta>
  void pull_back_softmax(const Head& of_scores, const Head& of_d_weights, Lse lse, Delta delta) {
    dot(weights_, own_, of_scores);
    dot(d_scores_, own_values_, of_d_weights);
    for (int e = 0; e < count_; ++e) weights_[e] = weights_[e] * scale_ - lse(tokens_[e]);
    exponentiate();
    for (int e = 0; e < count_; ++e)
      d_scores_[e] = weights_[e] * (d_scores_[e] - delta(tokens_[e]));
  }

  void exponentiate() {
    for (int e = 0; e < count_; e += kLanes<Real>) {
      vector_at(weights_ + e) = power_of_two<Real>(vector_at(weights_ + e) * Real(kLog2E));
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

  void dot(Real* results, const Real* own, const Head& rows) const {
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

  static void load(Real* __restrict target, const Tensor& tensor, TileOrigin origin) {
    const T* row = tensor.row<T>(origin.batch, origin.token, origin.head);
    for (int column = 0; column < tensor.width; ++column) target[column] = row[column].widen();
  }

  static void store(const Tensor& tensor, TileOrigin origin, const Real* sums, Real factor) {
    T* __restrict row = tensor.result_row<T>(origin.batch, origin.token, origin.head);
    for (int column = 0; column < tensor.width; ++column)
      row[column] = T::round(sums[column] * factor);
  }

  const Real scale_;
  // By query: its query and d_out. By key: its key and value.
  Real *own_, *own_values_, *sums_, *value_sums_, *part_;
  int count_ = 0;
  int tokens_[kBatch];
  alignas(kScratchAlignment) Real weights_[kBatch] = {};
  Real d_scores_[kBatch];
};

}  // namespace jsa::cpu::JSA_ISA

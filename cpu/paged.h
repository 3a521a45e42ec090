// Paged attention: a task is one work item under the heads that share its keys. Each query and head
// is a row. Keys lie along the lanes, so that a single row fills the vectors too.
#pragma once

#include "cpu/paged_keys.h"
#include "cpu/scores.h"

namespace jsa::cpu::JSA_ISA {

template <typename Real>
class Paged {
  static constexpr int kWidth = kPanel<Real>, kRowsAtOnce = 8 * kProductRows;

  // One row's pairs with the tile's keys.
  struct Pairs {
    Origin at;
    const PagedKey* keys;
    int count;

    void fill(const Interpreter& interpreter, int stages, int, int) const {
      int32_t* const queries = interpreter.leaf<int32_t>(Code::k_query, stages);
      for (int n = 0; queries && n < count; ++n) queries[n] = at.own;
      int32_t* const positions = interpreter.leaf<int32_t>(Code::k_key, stages);
      for (int n = 0; positions && n < count; ++n) positions[n] = keys[n].position;
    }
  };

 public:
  static Tasks<PagedParams> tasks(const PagedParams& p) {
    Arena arena;
    Paged{p, arena};
    return {int64_t{p.batch} * p.items.rows * (p.query.heads / p.heads_together), arena.used(),
            [](const PagedParams& p, int64_t task, void* scratch) {
              Arena arena(scratch);
              Paged(p, arena).run(task);
            }};
  }

 private:
  Paged(const PagedParams& p, Arena& arena)
      : p_(p),
        most_rows_(int64_t{p.item_height} * p.heads_together),
        query_pitch_(p.query.width + 16),
        out_pitch_(ceil_div(p.value.width, kWidth) * kWidth),
        query_(arena.take<Real>(most_rows_ * query_pitch_)),
        out_(arena.take<Real>(most_rows_ * out_pitch_)),
        maximum_(arena.take<Real>(most_rows_)),
        sum_(arena.take<Real>(most_rows_)),
        scores_(arena.take<Real>(kRowsAtOnce * kTile)),
        tile_(p, arena),
        interpreter_(p, arena, kTile) {}

  void run(int64_t task) {
    const int groups = p_.query.heads / p_.heads_together;
    first_head_ = task % groups * p_.heads_together, batch_ = task / groups / p_.items.rows;
    item_ = p_.item(batch_, task / groups % p_.items.rows);
    if (item_.count <= 0) return;
    with_dtype(p_.dtype, [&](auto element) { start<decltype(element)>(); });

    const PageReader<Real> key(p_, p_.key, p_.key_pages, batch_, p_.key_head(first_head_));
    const PageReader<Real> value(p_, p_.value, p_.value_pages, batch_, p_.key_head(first_head_));
    const auto absorb_tile = [&] {
      tile_.load(keys_, num_keys_, key, value);
      for (int row = 0; row < rows(); row += kRowsAtOnce)
        absorb(row, lesser(kRowsAtOnce, rows() - row));
      num_keys_ = 0, first_partial_ = kTile;
    };
    for_each_key(p_, batch_, first_head_, item_, [&](PagedKey next) {
      key.prefetch(next.slot), value.prefetch(next.slot);
      if (next.bits || is_ahead(next, 0)) first_partial_ = lesser(first_partial_, num_keys_);
      keys_[num_keys_++] = next;
      if (num_keys_ == kTile) absorb_tile();
    });
    if (num_keys_) absorb_tile();
    finish();
  }

  int rows() const { return item_.count * p_.heads_together; }
  Origin origin(int row) const {
    return {batch_, first_head_ + row / item_.count, item_.first + row % item_.count, 0};
  }
  bool is_ahead(const PagedKey& key, int query) const {
    return p_.masking.is_causal && key.position > item_.position + query;
  }

  template <typename T>
  void start() {
    for (int row = 0; row < rows(); ++row) {
      const T* const source = p_.query.template row<T>(batch_, origin(row).own, origin(row).head);
      for (int i = 0; i < p_.query.width; ++i) query_[row * query_pitch_ + i] = source[i].widen();
      maximum_[row] = kLowest<Real>, sum_[row] = 0;
    }
    std::memset(out_, 0, rows() * out_pitch_ * sizeof(Real));
  }

  void absorb(int first_row, int count) {
    for (int key = 0; key < num_keys_; key += kWidth) {
      multiply<Into::kOverwrite, Real>(scores_ + key,
                                       {query_ + first_row * query_pitch_, query_pitch_, 1},
                                       tile_.keys(key), count, p_.query.width, kTile);
    }
    for (int row = 0; row < count; ++row) to_weights(first_row + row, scores_ + row * kTile);
    for (int column = 0; column < p_.value.width; column += kWidth) {
      multiply<Into::kAdd, Real>(out_ + first_row * out_pitch_ + column, {scores_, kTile, 1},
                                 tile_.values(column), count, num_keys_, out_pitch_);
    }
  }

  // One step of a row's online softmax.
  void to_weights(int row, Real* scores) {
    const Origin at = origin(row);
    PairScores<Real, Pairs>(p_, interpreter_, {at, keys_, num_keys_}, /*may_drop=*/true)
        .to_logits(scores);
    const int query = at.own - item_.first,
              padded = ceil_div(num_keys_, kLanes<Real>) * kLanes<Real>;
    for (int n = first_partial_; n < num_keys_; ++n) {
      const PagedKey& key = keys_[n];
      const bool in_pattern = !key.bits || key.bits[query * kWordsPerRow] >> key.position % 32 & 1;
      if (!in_pattern || is_ahead(key, query)) scores[n] = -kInfinity;
    }
    for (int n = num_keys_; n < padded; ++n) scores[n] = -kInfinity;

    Real top = maximum_[row], sum = 0;
#pragma omp simd reduction(max : top)
    for (int n = 0; n < padded; ++n) top = top > scores[n] ? top : scores[n];
    for (int n = 0; n < padded; n += kLanes<Real>)
      vector_at(scores + n) = exponential<Real>(vector_at(scores + n) - top);
#pragma omp simd reduction(+ : sum)
    for (int n = 0; n < padded; ++n) sum += scores[n];
    if (top != maximum_[row]) {
      const Vector<Real> decay = exponential<Real>(splat(maximum_[row] - top));
      for (int i = 0; i < out_pitch_; i += kLanes<Real>)
        vector_at(out_ + row * out_pitch_ + i) *= decay;
      sum_[row] *= decay[0], maximum_[row] = top;
    }
    sum_[row] += sum;
  }

  void finish() const {
    for (int row = 0; row < rows(); ++row) {
      const Origin at = origin(row);
      const RowResult<Real> result(p_, batch_, at.own, at.head, maximum_[row], sum_[row]);
      result.store_statistics(p_, batch_, at.own, at.head);
      store_row(p_.dtype, p_.out, batch_, at.own, at.head, out_ + row * out_pitch_, 1,
                result.factor);
    }
  }

  const PagedParams& p_;
  const int64_t most_rows_, query_pitch_, out_pitch_;
  Real *const query_, *const out_, *const maximum_, *const sum_, *const scores_;
  KeyTile<Real> tile_;
  Interpreter interpreter_;
  int batch_ = 0, first_head_ = 0;
  WorkItem item_{};
  PagedKey keys_[kTile];
  int num_keys_ = 0, first_partial_ = kTile;  // all queries keep the keys before it
};

}  // namespace jsa::cpu::JSA_ISA

// The backward pass. No two tasks add to the same gradient, so results repeat bit for bit.
//
// Where there are enough key heads to keep the threads busy, a task is a whole key head: it walks
// the plan by key, and sums the queries' gradient on the way, in five products a tile. Otherwise
// each block row is a task, by key and again by query, which takes seven.
#pragma once

#include "cpu/packing.h"
#include "cpu/products.h"
#include "cpu/scores.h"

namespace jsa::cpu::JSA_ISA {

template <typename Real>
class Backward {
  static constexpr int kWidth = kPanel<Real>;

 public:
  static Tasks<BackwardParams> tasks(const BackwardParams& p, int threads) {
    const int64_t key_heads = int64_t{p.batch} * p.key.heads;
    const int64_t query_block_rows = int64_t{p.batch} * p.query.heads * p.by_query.num_block_rows;
    if (p.only_measures) return tasks</*kWholeHeads=*/false>(p, query_block_rows);
    if (5 * ceil_div<int64_t>(key_heads, threads) * threads <= 7 * key_heads) {
      return tasks</*kWholeHeads=*/true>(p, key_heads);
    }
    return tasks</*kWholeHeads=*/false>(p, key_heads * p.by_key.num_block_rows + query_block_rows);
  }

 private:
  template <bool kWholeHeads>
  static Tasks<BackwardParams> tasks(const BackwardParams& p, int64_t count) {
    Arena arena;
    Backward{p, arena, kWholeHeads};
    return {count, arena.used(), [](const BackwardParams& p, int64_t task, void* scratch) {
              Arena arena(scratch);
              Backward backward(p, arena, kWholeHeads);
              kWholeHeads ? backward.run_head(task) : backward.run_block_row(task);
            }};
  }

  Backward(const BackwardParams& p, Arena& arena, bool whole_heads)
      : p_(p),
        group_(p.query.heads / p.key.heads),
        pitch_(ceil_div(p.query.width, kWidth) * kWidth),
        own_(arena, p.dtype, p.query.width),
        own_values_(arena, p.dtype, p.value.width),
        gradient_(arena, p.dtype, p.query.width),
        d_value_(arena, p.dtype, p.value.width),
        streamed_(arena, p.dtype, p.query.width),
        streamed_values_(arena, p.dtype, p.value.width),
        weights_(arena.take<Real>(kTile * kWidth)),
        d_scores_(arena.take<Real>(kTile * kWidth)),
        scores_(p.scores.program ? arena.take<Real>(kTile * kWidth) : nullptr),
        num_rows_(whole_heads ? int64_t{group_} * p.query.places() : kTile),
        row_max_(arena.take<Real>(num_rows_)),
        log_sum_(arena.take<Real>(num_rows_)),
        delta_(arena.take<Real>(num_rows_)),
        key_columns_(whole_heads ? arena.take<Real>(kTile * pitch_) : nullptr),
        d_query_(whole_heads ? arena.take<Real>(num_rows_ * pitch_) : nullptr),
        interpreter_(p, arena, kPairsAtOnce),
        products_(p, arena) {}

  void run_head(int64_t task) {
    const int batch = task / p_.key.heads, key_head = task % p_.key.heads;
    const int first_head = key_head * group_, places = p_.query.places();
    for (int member = 0; member < group_; ++member) {
      read_statistics({batch, 0, first_head + member}, places, int64_t{member} * places);
    }
    std::memset(d_query_, 0, num_rows_ * pitch_ * sizeof(Real));
    for (int block_row = 0; block_row < p_.by_key.num_block_rows; ++block_row)
      own_keys({batch, block_row * kTile, key_head});

    const Real* sums = d_query_;
    const Real scale = scale_of<Real>(p_, batch);
    for (int head = first_head; head < first_head + group_; ++head) {
      for (int place = 0; place < places; ++place, sums += pitch_) {
        if (const int token = p_.d_query.address(batch, place); token >= 0)
          store_row(p_.dtype, p_.d_query, batch, token, head, sums, /*stride=*/1, scale);
      }
    }
  }

  void run_block_row(int64_t task) {
    const int64_t key_tasks =
        p_.only_measures ? 0 : int64_t{p_.batch} * p_.key.heads * p_.by_key.num_block_rows;
    const bool by_key = task < key_tasks;
    const TileLists& lists = by_key ? p_.by_key : p_.by_query;
    const int heads = by_key ? p_.key.heads : p_.query.heads;
    if (!by_key) task -= key_tasks;
    const int head = task / lists.num_block_rows % heads,
              batch = task / lists.num_block_rows / heads;
    const int block_row =
        block_row_by_rank(lists, batch, by_key ? head * group_ : head, task % lists.num_block_rows);
    by_key ? own_keys({batch, block_row * kTile, head})
           : own_queries({batch, block_row * kTile, head});
  }

  void own_keys(TileOrigin keys) {
    own_.load(p_.key, keys);
    own_values_.load(p_.value, keys);
    if (d_query_) load_key_columns(keys);
    gradient_.clear();
    d_value_.clear();
    for (int member = 0; member < group_; ++member) {
      const int head = keys.head * group_ + member;
      TileWalk<Axis::kKey> walk(p_, p_.by_key, keys.batch, head, keys.place / kTile);
      int tile;
      for (TileMask mask; walk.next(tile, mask);) {
        const TileOrigin queries{keys.batch, tile * kTile, head};
        const int count = queries.rows_in(p_.query);
        streamed_.load(p_.query, queries);
        streamed_values_.load(p_.d_out, queries);
        if (!d_query_) read_statistics(queries, count, 0);
        const int64_t first_statistic =
            d_query_ ? int64_t{member} * p_.query.places() + queries.place : 0;
        add_tile<Axis::kKey>(mask, {keys.batch, head, keys.place, queries.place},
                             keys.rows_in(p_.key), count, first_statistic);
      }
    }
    gradient_.store(p_.d_key, keys, scale_of<Real>(p_, keys.batch));
    d_value_.store(p_.d_value, keys, p_.scores.boost);
  }

  void own_queries(TileOrigin queries) {
    const int count = queries.rows_in(p_.query);
    own_.load(p_.query, queries);
    own_values_.load(p_.d_out, queries);
    read_statistics(queries, count, 0);
    for (int row = count; row < kTile; ++row)
      row_max_[row] = delta_[row] = 0, log_sum_[row] = kInfinity;
    gradient_.clear();
    TileWalk<Axis::kQuery> walk(p_, p_.by_query, queries.batch, queries.head,
                                queries.place / kTile);
    int tile;
    for (TileMask mask; walk.next(tile, mask);) {
      const TileOrigin keys{queries.batch, tile * kTile, p_.key_head(queries.head)};
      streamed_.load(p_.key, keys);
      streamed_values_.load(p_.value, keys);
      add_tile<Axis::kQuery>(mask, {queries.batch, queries.head, queries.place, keys.place}, count,
                             keys.rows_in(p_.key), 0);
    }
    if (p_.only_measures) return;
    gradient_.store(p_.d_query, queries, scale_of<Real>(p_, queries.batch));
  }

  // `first_statistic` is the index in row_max_, log_sum_ and delta_ of the tile's first query.
  template <Axis kOwn>
  void add_tile(const TileMask& mask, Origin tile, int own_rows, int streamed_rows,
                int64_t first_statistic) {
    const int width = p_.query.width, value_width = p_.value.width;
    for (int row = 0; row < own_rows; row += kWidth) {
      const Origin at{tile.batch, tile.head, tile.own + row, tile.streamed};
      const auto kept = PanelMask<Real>::template of<kOwn>(p_.masking, mask, at);
      kept.for_each_span(streamed_rows, [&](int first, int count) {
        products_.template multiply<Into::kOverwrite>(weights_, streamed_.rows(first),
                                                      own_.panel(row), count, width);
        const PanelScores<Real, kOwn> panel(
            p_, interpreter_, {{at.batch, at.head, at.own, at.streamed + first}, count * kWidth},
            mask.by_pair);
        panel.to_logits(weights_, scores_);
        kept.drop_others(weights_, first, count);
        products_.template multiply<Into::kOverwrite>(d_scores_, streamed_values_.rows(first),
                                                      own_values_.panel(row), count, value_width);
        const int64_t first_query = first_statistic + (kOwn == Axis::kKey ? first : row);
        panel.drop_out(d_scores_, p_.scores.boost);
        pull_back_softmax<kOwn>(first_query, count);
        panel.pull_back(scores_, d_scores_, weights_, kOwn == Axis::kKey || p_.only_measures);
        if (p_.only_measures) return;
        const auto add_to_own_gradient = [&] {
          products_.template multiply<Into::kAdd>(gradient_.panel(row), streamed_.transposed(first),
                                                  d_scores_, width, count);
        };
        // A query's d_scores sum to zero. Rounded, they would let the keys' mean into its gradient.
        if (kOwn == Axis::kQuery)
          return products_.without_rounding(d_scores_, count * kWidth, add_to_own_gradient);
        add_to_own_gradient();
        panel.drop_out(weights_);
        products_.template multiply<Into::kAdd>(
            d_value_.panel(row), streamed_values_.transposed(first), weights_, value_width, count);
        if (!d_query_) return;
        products_.without_rounding(d_scores_, count * kWidth, [&] {
          for (int column = 0; column < width; column += kWidth) {
            products_.template multiply<Into::kAdd>(d_query_ + first_query * pitch_ + column,
                                                    {d_scores_, kWidth, 1},
                                                    key_columns_ + column * kTile + row * kWidth,
                                                    count, lesser(kWidth, own_rows - row), pitch_);
          }
        });
      });
    }
  }

  // Turns logits into weights, and the weights' gradient into the logits'.
  template <Axis kOwn>
  void pull_back_softmax(int64_t first_query, int count) {
    const Real *row_max = row_max_ + first_query, *log_sum = log_sum_ + first_query;
    const Real* delta = delta_ + first_query;
    Real *weights = weights_, *d_scores = d_scores_;
    for (int token = 0; token < count; ++token, weights += kWidth, d_scores += kWidth) {
      JSA_UNROLL
      for (int lane = 0; lane < kWidth; lane += kLanes<Real>) {
        const auto of_query = [&](const Real* values) {
          return kOwn == Axis::kKey ? splat(values[token]) : vector_at(values + lane);
        };
        Vector<Real>&weight = vector_at(weights + lane), &gradient = vector_at(d_scores + lane);
        weight = exponential<Real>(weight - of_query(row_max) - of_query(log_sum));
        gradient = weight * (gradient - of_query(delta));
      }
    }
  }

  // Fills row_max_, log_sum_ and delta_ from index `first` on. A query with no kept key gets
  // weights of 0.
  void read_statistics(TileOrigin queries, int count, int64_t first) {
    const int width = p_.out.width, batch = queries.batch, head = queries.head;
    for_each_row<Real>(p_.dtype, p_.out, queries, count, [&](int row, const auto* out) {
      row_max_[first + row] = delta_[first + row] = 0, log_sum_[first + row] = kInfinity;
      const int token = queries.token(p_.out, row);
      if (!out || *p_.log_sum.row<Real>(batch, token, head) == kLowest<Real>) return;
      const auto* d_out = p_.d_out.row<std::remove_pointer_t<decltype(out)>>(batch, token, head);
      Real dot = 0;
      _Pragma("omp simd reduction(+ : dot)")
      for (int i = 0; i < width; ++i) {
        dot += out[i].widen() * d_out[i].widen();
      }
      row_max_[first + row] = *p_.row_max.row<Real>(batch, token, head);
      log_sum_[first + row] = *p_.log_sum.row<Real>(batch, token, head);
      delta_[first + row] = dot - *p_.d_lse.row<Real>(batch, token, head);
    });
  }

  // A second copy of the owned keys, as [panel of columns, key, lane], for the queries' gradient.
  void load_key_columns(TileOrigin keys) {
    for_each_row<Real>(p_.dtype, p_.key, keys, keys.rows_in(p_.key),
                       [&](int row, const auto* source) {
                         for (int first = 0; first < p_.key.width; first += kWidth) {
                           Real* __restrict target = key_columns_ + first * kTile + row * kWidth;
                           const int count = source ? lesser(kWidth, p_.key.width - first) : 0;
                           for (int lane = 0; lane < count; ++lane)
                             target[lane] = source[first + lane].widen();
                           for (int lane = count; lane < kWidth; ++lane) target[lane] = 0;
                         }
                       });
  }

  const BackwardParams& p_;
  const int group_, pitch_;
  // The pass by key owns key and value, and streams query and d_out. By query, they swap.
  PanelTile<Real> own_, own_values_, gradient_, d_value_;
  RowTile<Real> streamed_, streamed_values_;
  Real *weights_, *d_scores_, *scores_;
  const int64_t num_rows_;
  Real *row_max_, *log_sum_, *delta_;
  Real *key_columns_, *d_query_;  // null unless the task is a whole head
  Interpreter interpreter_;
  Products<Real> products_;
};

}  // namespace jsa::cpu::JSA_ISA

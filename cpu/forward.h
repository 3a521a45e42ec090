// The forward pass: a task is one tile of queries of one head.
#pragma once

#include "cpu/packing.h"
#include "cpu/products.h"
#include "cpu/scores.h"

namespace jsa::cpu::JSA_ISA {

template <typename Real>
class Forward {
  static constexpr int kWidth = kPanel<Real>;

 public:
  static Tasks<AttentionParams> tasks(const AttentionParams& p) {
    Arena arena;
    Forward{p, arena};
    return {int64_t{p.batch} * p.query.heads * p.by_query.num_block_rows, arena.used(),
            [](const AttentionParams& p, int64_t task, void* scratch) {
              Arena arena(scratch);
              Forward(p, arena).run(task);
            }};
  }

 private:
  Forward(const AttentionParams& p, Arena& arena)
      : p_(p),
        query_(arena, p.dtype, p.query.width),
        out_(arena, p.dtype, p.value.width),
        key_(arena, p.dtype, p.key.width),
        value_(arena, p.dtype, p.value.width),
        scores_(arena.take<Real>(kTile * kWidth)),
        maximum_(arena.take<Real>(kTile)),
        sum_(arena.take<Real>(kTile)),
        interpreter_(p, arena, kPairsAtOnce),
        products_(p, arena) {}

  void run(int64_t task) {
    const int block_rows = p_.by_query.num_block_rows;
    const int head = task / block_rows % p_.query.heads, batch = task / block_rows / p_.query.heads;
    const int block_row = block_row_by_rank(p_.by_query, batch, head, task % block_rows);
    const TileOrigin origin{batch, block_row * kTile, head};
    const int queries = origin.rows_in(p_.query);
    query_.load(p_.query, origin);
    out_.clear();
    for (int row = 0; row < kTile; ++row) maximum_[row] = kLowest<Real>, sum_[row] = 0;

    TileWalk<Axis::kQuery> walk(p_, p_.by_query, batch, head, block_row);
    int tile;
    for (TileMask mask; walk.next(tile, mask);) {
      const TileOrigin keys{batch, tile * kTile, p_.key_head(head)};
      key_.load(p_.key, keys);
      value_.load(p_.value, keys);
      if (mask.by_pair) value_.clear_excluded(key_mask_bits(p_.masking, batch), keys.place);
      for (int row = 0; row < queries; row += kWidth) {
        const Origin at{batch, head, origin.place + row, keys.place};
        const auto kept = PanelMask<Real>::template of<Axis::kQuery>(p_.masking, mask, at);
        kept.for_each_span(keys.rows_in(p_.key), [&](int first, int count) {
          products_.template multiply<Into::kOverwrite>(scores_, key_.rows(first),
                                                        query_.panel(row), count, p_.key.width);
          const PanelScores<Real, Axis::kQuery> panel(
              p_, interpreter_, {{batch, head, at.own, at.streamed + first}, count * kWidth},
              mask.by_pair);
          panel.to_logits(scores_);
          kept.drop_others(scores_, first, count);
          absorb(row, count);
          panel.drop_out(scores_);
          products_.template multiply<Into::kAdd>(out_.panel(row), value_.transposed(first),
                                                  scores_, p_.value.width, count);
        });
      }
    }

    for (int row = 0; row < queries; ++row) {
      const int token = origin.token(p_.out, row);
      if (token < 0) continue;
      const RowResult<Real> result(p_, batch, token, head, maximum_[row], sum_[row]);
      result.store_statistics(p_, batch, token, head);
      out_.store(p_.out, origin, row, result.factor, result.earlier_factor);
    }
  }

  // A step of the online softmax: turns a panel's logits into weights, and rescales earlier sums.
  void absorb(int first_row, int count) {
    Vector<Real> top[kPanelVectors], correction[kPanelVectors], sum[kPanelVectors] = {};
    const auto each_vector = [](Real* row, auto visit) {
      JSA_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) visit(v, vector_at(row + v * kLanes<Real>));
    };

    each_vector(maximum_ + first_row, [&](int v, Vector<Real>& maximum) { top[v] = maximum; });
    for (int key = 0; key < count; ++key) {
      each_vector(scores_ + key * kWidth,
                  [&](int v, Vector<Real>& score) { top[v] = top[v] > score ? top[v] : score; });
    }
    for (int key = 0; key < count; ++key) {
      each_vector(scores_ + key * kWidth, [&](int v, Vector<Real>& score) {
        score = exponential<Real>(score - top[v]);
        sum[v] += score;
      });
    }

    each_vector(maximum_ + first_row, [&](int v, Vector<Real>& maximum) {
      correction[v] = exponential<Real>(maximum - top[v]);
      maximum = top[v];
    });
    each_vector(sum_ + first_row,
                [&](int v, Vector<Real>& total) { total = total * correction[v] + sum[v]; });
    Real* const out = out_.panel(first_row);
    for (int column = 0; column < p_.value.width; ++column) {
      each_vector(out + column * kWidth,
                  [&](int v, Vector<Real>& entry) { entry *= correction[v]; });
    }
  }

  const AttentionParams& p_;
  PanelTile<Real> query_, out_;
  RowTile<Real> key_, value_;
  Real *scores_, *maximum_, *sum_;
  Interpreter interpreter_;
  Products<Real> products_;
};

}  // namespace jsa::cpu::JSA_ISA

// The pairs of a block row, a panel at a time, with the same operations as RowPairs. A pass
// that is written in those runs on both engines.
#pragma once

#include "cpu/packing.h"
#include "cpu/products.h"
#include "cpu/scores.h"

namespace jsa::cpu::JSA_ISA {

template <typename RealType, Axis kOwnAxis>
class TilePairs {
 public:
  using Real = RealType;
  using Owner = TileOrigin;
  static constexpr Axis kOwn = kOwnAxis;
  static constexpr int kWidth = kPanel<Real>, kCapacity = kTile * kWidth;

  // A task is one block row, longest first.
  struct Owners {
    const TileLists& lists;
    int batch, heads, group;

    int64_t count_tasks() const { return int64_t{batch} * heads * lists.num_block_rows; }

    template <typename Visit>
    void for_each(int64_t task, Visit visit) const {
      const int head = task / lists.num_block_rows % heads,
                example = task / lists.num_block_rows / heads;
      const int block_row =
          block_row_by_rank(lists, example, head * group, task % lists.num_block_rows);
      visit(Owner{example, block_row * kTile, head});
    }
  };

  template <typename Params>
  static Owners owners(const Params& p) {
    if constexpr (kOwn == Axis::kQuery) {
      return {p.by_query, p.batch, p.query.heads, 1};
    } else {
      return {p.by_key, p.batch, p.key.heads, p.query.heads / p.key.heads};
    }
  }

  // The rows of a tensor by query or by key. One with no data is zero. Tiles have no edges.
  template <Axis kSide>
  struct Operand {
    const Tensor& tensor;
    std::conditional_t<kSide == kOwn, PanelTile<Real>, RowTile<Real>> tile;

    Operand(Arena& arena, DType dtype, const Tensor& tensor, const Table& = {})
        : tensor(tensor), tile(arena, dtype, tensor.width) {}
    explicit operator bool() const { return tensor.data; }

    void reach(Axis side, TileOrigin origin) {
      if (side == kSide && *this) tile.load(tensor, origin);
    }
  };

  // A row for each owned token.
  struct Sums {
    const Tensor& result;
    PanelTile<Real> tile;

    Sums(Arena& arena, DType dtype, const Tensor& result, const Table& = {})
        : result(result), tile(arena, dtype, result.width) {}

    void reach(Axis side, TileOrigin) {
      if (side == kOwn) tile.clear();
    }
    void store(Owner owner, Real factor = 1) const { tile.store(result, owner, factor); }
  };

  template <typename Params>
  TilePairs(const Params& p, Arena& arena)
      : p_(p), owners_(owners(p)), interpreter_(p, arena, kPairsAtOnce), products_(p, arena) {}

  // Clears the Sums among the operands, and calls `visit(scores)` on each step.
  template <typename Visit, typename... Operands>
  void for_each_step(Owner owner, Visit visit, Operands&... operands) {
    const Tensor& others = kOwn == Axis::kQuery ? p_.key : p_.query;
    const int own_rows = owner.rows_in(kOwn == Axis::kQuery ? p_.query : p_.key);
    (operands.reach(kOwn, owner), ...);
    for (int head = owner.head * owners_.group; head < (owner.head + 1) * owners_.group; ++head) {
      TileWalk<kOwn> walk(p_, owners_.lists, owner.batch, head, owner.place / kTile);
      int tile;
      for (TileMask mask; walk.next(tile, mask);) {
        const TileOrigin streamed{owner.batch, tile * kTile,
                                  kOwn == Axis::kQuery ? p_.key_head(head) : head};
        (operands.reach(opposite(kOwn), streamed), ...);
        for (row_ = 0; row_ < own_rows; row_ += kWidth) {
          const Origin at{owner.batch, head, owner.place + row_, streamed.place};
          kept_ = PanelMask<Real>::template of<kOwn>(p_.masking, mask, at);
          kept_.for_each_span(streamed.rows_in(others), [&](int first, int tokens) {
            first_ = first, tokens_ = tokens;
            visit(PanelScores<Real, kOwn>(p_, interpreter_,
                                          {{at.batch, head, at.own, at.streamed + first}, count()},
                                          mask.by_pair));
          });
        }
      }
    }
  }

  // The number of pairs in this step.
  int count() const { return tokens_ * kWidth; }

  void drop_others(Real* logits) const { kept_.drop_others(logits, first_, tokens_); }

  template <Into kInto = Into::kOverwrite>
  void dot(Real* entries, const Operand<Axis::kQuery>& a, const Operand<Axis::kKey>& b) {
    if (!a || !b) {
      if (kInto == Into::kOverwrite) std::memset(entries, 0, count() * sizeof(Real));
    } else if constexpr (kOwn == Axis::kQuery) {
      products_.template multiply<kInto>(entries, b.tile.rows(first_), a.tile.panel(row_), tokens_,
                                         a.tensor.width);
    } else {
      products_.template multiply<kInto>(entries, a.tile.rows(first_), b.tile.panel(row_), tokens_,
                                         a.tensor.width);
    }
  }

  // One column of the queries' numbers, for the vector of entries at `index`.
  Vector<Real> of_query(const Operand<Axis::kQuery>& numbers, int column, int index) const {
    if constexpr (kOwn == Axis::kQuery) {
      return vector_at(numbers.tile.panel(row_) + column * kWidth + index % kWidth);
    } else {
      return splat(numbers.tile.rows(first_ + index / kWidth).data[column]);
    }
  }

  // `factor` is what the sums will be stored with. Not on AMX: the tangents' terms cancel, which
  // they would not after its rounding.
  void add_weighted(Sums& sums, const Real* weights, const Operand<opposite(kOwn)>& rows,
                    Real /*factor*/ = 1) const {
    if (!rows || !sums.result.data) return;
    multiply<Into::kAdd>(sums.tile.panel(row_), rows.tile.transposed(first_), weights,
                         sums.result.width, tokens_);
  }

  // Adds each owned token's entries to `sums`, which has one column.
  void add_up(Sums& sums, const Real* entries) const {
    for (int lane = 0; lane < kWidth; lane += kLanes<Real>) {
      Vector<Real> total = {};
      for (int i = lane; i < count(); i += kWidth) total += vector_at(entries + i);
      vector_at(sums.tile.panel(row_) + lane) += total;
    }
  }

  // After the last step: `target` = `function(target, scalar, row)`, for each token and column.
  template <typename Row, typename Function>
  void update(Sums& target, const Sums& scalars, const Row& rows, Function function) const {
    const int width = target.result.width;
    for (int row = 0; row < kTile; row += kWidth) {
      Real* __restrict const results = target.tile.panel(row);
      const Real *const scalar = scalars.tile.panel(row), *const others = rows.tile.panel(row);
      for (int i = 0; i < width * kWidth; i += kWidth) {
        for (int lane = 0; lane < kWidth; ++lane)
          results[i + lane] = function(results[i + lane], scalar[lane], others[i + lane]);
      }
    }
  }

 private:
  const AttentionParams& p_;
  const Owners owners_;
  Interpreter interpreter_;
  Products<Real> products_;
  PanelMask<Real> kept_;
  int row_ = 0, first_ = 0, tokens_ = 0;  // the panel's first row, and its streamed tokens
};

}  // namespace jsa::cpu::JSA_ISA

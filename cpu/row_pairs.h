// The pairs of one token, a batch at a time, with the same operations as TilePairs. It also adds
// each entry's edge features to its key and value.
#pragma once

#include "common/pair_rules.h"
#include "cpu/gather.h"
#include "cpu/scores.h"

namespace jsa::cpu::JSA_ISA {

template <typename RealType, Axis kOwnAxis>
class RowPairs {
  using Pair = RowWalk<>::Pair;

 public:
  using Real = RealType;
  using Owner = RowOrigin;
  static constexpr Axis kOwn = kOwnAxis;
  static constexpr int kCapacity = Batch::kCapacity;

  static RowOwners owners(const Problem& p) {
    const Tensor& own = kOwn == Axis::kQuery ? p.query : p.key;
    return {p.batch, own.heads, own.tokens};
  }

  // The rows of a tensor by query or by key, and by key those of edge features. Either is zero if
  // it has no data.
  template <Axis kSide>
  struct Operand {
    const DType dtype;
    const Tensor& tensor;
    const Table& edges;
    Real* const own;
    HeadRows<Real> rows, edge_rows;

    Operand(Arena& arena, DType dtype, const Tensor& tensor, const Table& edges = kNoTable)
        : dtype(dtype),
          tensor(tensor),
          edges(edges),
          own(arena.take<Real>(kSide == kOwn ? tensor.width : 0)) {}

    void reach(const Problem& p, int batch, int query_head) {
      if (tensor.data)
        rows = {dtype, tensor, batch, kSide == Axis::kQuery ? query_head : p.key_head(query_head)};
      if (edges) edge_rows = {dtype, edges, batch, query_head};
    }

    JSA_INLINE void begin(int token) {
      if (kSide == kOwn && tensor.data) rows.load(own, token);
    }

    JSA_INLINE void prefetch(Pair pair) const {
      if (kSide != kOwn) rows.prefetch(pair.token);
      if (kSide == Axis::kKey) edge_rows.prefetch(pair.place);
    }
  };

  // The owned token's row, and by key the gradient of its entries' edge features.
  struct Sums {
    const DType dtype;
    const Tensor& result;
    const Table& edges;
    Real* const own;
    HeadRows<Real> rows, edge_rows;

    Sums(Arena& arena, DType dtype, const Tensor& result, const Table& edges = kNoTable)
        : dtype(dtype), result(result), edges(edges), own(arena.take<Real>(result.width)) {}

    void reach(const Problem& p, int batch, int query_head) {
      if (result.data)
        rows = {dtype, result, batch, kOwn == Axis::kQuery ? query_head : p.key_head(query_head)};
      if (edges)
        edge_rows = {p.edges->gradients_are_wide ? kDTypeOf<Real> : dtype, edges, batch,
                     query_head};
    }

    JSA_INLINE void begin(int) {
      for (int i = 0; i < result.width; i += kLanes<Real>) vector_at(own + i) = Vector<Real>{};
    }

    JSA_INLINE void prefetch(Pair pair) const {
      if (kOwn == Axis::kKey) edge_rows.prefetch(pair.place);
    }

    void store(Owner owner, Real factor = 1) const { rows.store(own, owner.token, factor); }
  };

  RowPairs(const RowParams& p, Arena& arena) : p_(p), interpreter_(p, arena, kCapacity) {}

  // Clears the Sums among the operands, and calls `visit(scores)` on each step.
  template <typename Visit, typename... Operands>
  void for_each_step(Owner owner, Visit visit, Operands&... operands) {
    const RowLists& lists = kOwn == Axis::kQuery ? p_.by_query : p_.by_key;
    const int group = kOwn == Axis::kQuery ? 1 : p_.group.value();
    const int row = kOwn == Axis::kQuery
                        ? pattern_row(lists, query_offset(p_, owner.batch), owner.token)
                        : owner.token;
    for (int head = owner.head * group; head < (owner.head + 1) * group; ++head) {
      if (owner.batch != at_.batch || head != at_.head)
        (operands.reach(p_, owner.batch, head), ...);
      if (head == owner.head * group) (operands.begin(owner.token), ...);
      at_ = {owner.batch, owner.token, head};
      const PairRules<kOwn> rules(p_, owner.batch, head, owner.token);
      const auto take = [&](Pair& pair) __attribute__((always_inline)) {
        if ((pair.token = rules.look_up(p_, pair.token)) < 0) return false;
        (operands.prefetch(pair), ...);
        return true;
      };
      batch_.for_each({lists, lists.matrix(owner.batch, head)}, row, take, [&] {
        visit(
            PairScores<Real, Entries>(p_, interpreter_, {at_, batch_, count()}, /*may_drop=*/true));
      });
    }
  }

  // The number of pairs in this step. Arrays with an entry for each are padded to whole vectors.
  int count() const { return batch_.count; }

  void drop_others(Real*) const {}

  template <Into kInto = Into::kOverwrite>
  void dot(Real* entries, const Operand<Axis::kQuery>& a, const Operand<Axis::kKey>& b) const {
    if (kInto == Into::kOverwrite) std::memset(entries, 0, kCapacity * sizeof(Real));
    if (!a.tensor.data) return;
    constexpr bool kOwnsQuery = kOwn == Axis::kQuery;
    if (b.tensor.data) {
      (kOwnsQuery ? b.rows : a.rows)
          .add_dots(entries, kOwnsQuery ? a.own : b.own, batch_.tokens, count());
    }
    if (b.edges) {
      b.edge_rows.add_dots(entries, kOwnsQuery ? a.rows.only(at_.token) : a.rows, batch_.tokens,
                           batch_.places, count());
    }
  }

  // One column of the queries' numbers, for the vector of entries at `index`.
  Vector<Real> of_query(const Operand<Axis::kQuery>& numbers, int column, int index) const {
    if (kOwn == Axis::kQuery) return splat(numbers.own[column]);
    alignas(kVectorBytes) Real values[kLanes<Real>] = {};
    for (int e = index; e < lesser(count(), index + kLanes<Real>); ++e)
      values[e - index] = numbers.rows.template row<Real>(batch_.tokens[e])[column];
    return vector_at(values);
  }

  // `factor` is what the sums will be stored with.
  void add_weighted(Sums& sums, const Real* weights, const Operand<opposite(kOwn)>& rows,
                    Real factor = 1) const {
    if (!sums.result.data) return;
    if (rows.tensor.data) rows.rows.add_weighted(sums.own, weights, batch_.tokens, count());
    if constexpr (kOwn == Axis::kQuery) {
      if (rows.edges) rows.edge_rows.add_weighted(sums.own, weights, batch_.places, count());
    } else if (sums.edges && rows.tensor.data) {
      sums.edge_rows.add_outer(weights, rows.rows, batch_.tokens, batch_.places, count(), factor);
    }
  }

  // Adds the step's entries to `sums`, which has one column.
  void add_up(Sums& sums, const Real* entries) const {
    Real total = 0;
    for (int e = 0; e < count(); ++e) total += entries[e];
    *sums.own += total;
  }

  // After the last step: `target` = `function(target, scalar, row)`, for each column.
  template <typename Row, typename Function>
  void update(Sums& target, const Sums& scalars, const Row& rows, Function function) const {
    Real* __restrict const results = target.own;
    for (int i = 0, width = target.result.width; i < width; ++i)
      results[i] = function(results[i], *scalars.own, rows.own[i]);
  }

 private:
  static constexpr Table kNoTable{};

  // Tells a program which pairs it has.
  struct Entries {
    RowOrigin at;
    const Batch& batch;
    int count;

    void fill(const Interpreter& interpreter, int stages, int, int) const {
      const auto fill_with = [&](Code leaf, auto value) {
        int32_t* const values = interpreter.leaf<int32_t>(leaf, stages);
        for (int e = 0; values && e < count; ++e) values[e] = value(e);
      };
      constexpr bool kOwnsQuery = kOwn == Axis::kQuery;
      fill_with(kOwnsQuery ? Code::k_query : Code::k_key, [&](int) { return at.token; });
      fill_with(kOwnsQuery ? Code::k_key : Code::k_query, [&](int e) { return batch.tokens[e]; });
      fill_with(Code::k_place, [&](int e) { return batch.places[e]; });
    }
  };

  const RowParams& p_;
  RowOrigin at_{-1, -1, -1};  // with the query head
  Batch batch_;
  Interpreter interpreter_;
};

}  // namespace jsa::cpu::JSA_ISA

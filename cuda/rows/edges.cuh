// Edge features in the row kernels: what each entry adds to its key and to its value.
#pragma once

#include "cuda/rows/subwarp.cuh"

namespace jsa::cuda::rows {

template <typename Params>
struct EdgeParams : Params {
  Edges features;
};

template <typename Params, bool kEdges>
using WithEdges = std::conditional_t<kEdges, EdgeParams<Params>, Params>;

// A round's rows of one table, which may be empty. Without kEdges, it does nothing.
template <typename Subwarp, bool kEdges>
class EdgeRows {
  using Real = typename Subwarp::Real;

 public:
  template <typename Params>
  JSA_DEVICE void reach(const Params& p, Table Edges::* table, int batch, int query_head) {
    if constexpr (kEdges) head_ = {p.features.*table, batch, query_head};
  }

  template <typename Item>
  JSA_DEVICE void gather(const Item& item) {
    if (kEdges) head_.gather(rows_, item.token < 0 ? -1 : item.place);
  }

  // `by_query` is a Row, or a Round.
  template <typename ByQuery>
  JSA_DEVICE Real add_dots(Real dot, const ByQuery& by_query) const {
    return kEdges ? dot + Subwarp::dots(by_query, rows_) : dot;
  }

  JSA_DEVICE void add(typename Subwarp::Sums& sums, Real own_weight) const {
    if (kEdges) Subwarp::add(sums, own_weight, rows_);
  }

 private:
  typename Subwarp::Head head_;
  typename Subwarp::Round rows_ = {};
};

// A term of each pair's gradient: the weight that its lanes hold, times its gathered row.
template <typename Subwarp>
struct EdgeTerm {
  typename Subwarp::Real own_weight;
  const typename Subwarp::Round& rows;

  JSA_DEVICE void add_to(typename Subwarp::Sums& sums, int pair) const {
    const auto weight = Subwarp::of_pair(pair, own_weight);
    JSA_UNROLL
    for (int i = 0; i < Subwarp::kSize; ++i) sums[i] += weight * rows[pair][i];
  }
};

// Adds a lane's columns to a row of a gradient. Reductions need not wait for what the row holds.
template <typename Subwarp>
JSA_DEVICE void add_to_edge(const Table& table, bool is_wide, int batch, int head, int place,
                            const typename Subwarp::Sums& sums) {
  using T = typename Subwarp::T;
  JSA_UNROLL
  for (int i = 0; i < Subwarp::kSize; i += Subwarp::kPerVector) {
    if (place < 0 || Subwarp::column(i) >= table.columns) continue;
    const int64_t at = int64_t{place} * table.columns + Subwarp::column(i);
    const auto* const x = sums + i;
    if constexpr (sizeof(T) == 8) {
      double* const target = table.of<double>(batch, head) + at;
      add_atomically(target[0], x[0]), add_atomically(target[1], x[1]);
    } else if (sizeof(T) == 4 || is_wide) {
      JSA_UNROLL
      for (int e = 0; e < Subwarp::kPerVector; e += 4)
        add_four(table.of<float>(batch, head) + at + e, x[e], x[e + 1], x[e + 2], x[e + 3]);
    } else if constexpr (sizeof(T) == 2) {
      add_to<T>(reinterpret_cast<uint4*>(table.of<T>(batch, head) + at),
                {pack_pair<T>(x[0], x[1]), pack_pair<T>(x[2], x[3]), pack_pair<T>(x[4], x[5]),
                 pack_pair<T>(x[6], x[7])});
    }
  }
}

// By key: adds a round's terms to the gradients that are wanted. All lanes must call it.
template <typename Subwarp, int kTerms, typename Item>
JSA_DEVICE void add_edge_gradients(const Edges& edges, int batch, int query_head, const Item& item,
                                   const EdgeTerm<Subwarp> (&of_key)[kTerms],
                                   const EdgeTerm<Subwarp>& of_value) {
  JSA_UNROLL
  for (int pair = 0; pair < Subwarp::kRound; ++pair) {
    const int place = Subwarp::of_pair(pair, item.token < 0 ? -1 : item.place);
    typename Subwarp::Sums sums = {};
    const auto add = [&](const Table& table) {
      add_to_edge<Subwarp>(table, edges.gradients_are_wide, batch, query_head, place, sums);
    };
    JSA_UNROLL
    for (const auto& term : of_key) term.add_to(sums, pair);
    if (edges.d_key.data != edges.d_value.data) add(edges.d_key), clear(sums);
    of_value.add_to(sums, pair);
    add(edges.d_value);
  }
}

}  // namespace jsa::cuda::rows

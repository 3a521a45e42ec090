// What a handler hands to a launcher: plain structs, free of XLA, usable on host and device.
#pragma once

#include <cfloat>

#include "common/arrays.h"

namespace jsa {

// Keywords that drop pairs from the plan at run time; see masking.h. They are indexed by place
// (Tensor::address), and padded to whole tiles.
struct Masking {
  static constexpr int kMaxMatrices = 3;

  struct Side {
    BitMatrix matrices[kMaxMatrices];
    Table codes;    // for tiles: a TileCode for each that the plan lists
    Table indices;  // for gathered blocks: in place of the plan's; see gathered/walk.cuh
  };

  bool is_causal;  // by place
  int num_matrices;
  Table key_mask;       // a bit for each key. What the others hold, even NaN, must reach nothing
  Table ranges;         // two rows: each query's first position, and the one after its last
  Table key_positions;  // for the ranges, if they are not the keys' places
  Table query_ids, key_ids;
  Side by_query, by_key;
  const uint32_t* quarter_bits;  // the bit masks of the tile codes below kWhole

  JSA_INLINE const Side& side(Axis own) const { return own == Axis::kQuery ? by_query : by_key; }
  JSA_INLINE bool any_arrays() const { return num_matrices || key_mask || ranges || query_ids; }
};

// Keywords that change scores or weights; see scores.h. Floats are float32, or float64 for float64.
struct Scores {
  Table scale;    // in place of Problem::scale
  Table offsets;  // the first query's row in the plan
  // For ALiBi: either the first query's position, with both axes counting on by place, or a
  // position for each place.
  Table first_position, query_positions, key_positions;
  Table slopes, sinks, bias, sparse_bias;
  bool bias_is_bfloat16;
  double softcap;  // or 0

  // For tiles: each block's entry in the value layout, or -1.
  Table entries;
  int query_shift, key_shift;

  // A weight survives dropout if its two draws' product, in 32 bits, is at least the threshold.
  Table query_draws, key_draws;
  uint32_t threshold;
  double boost;  // 1 / (1 - rate)

  JSA_INLINE bool any_biases() const { return bias || sparse_bias; }
  JSA_INLINE bool any_options() const {
    return scale || query_draws || softcap != 0 || slopes || any_biases();
  }
};

// A query's softmax is saved as two numbers: a weight is exp((logit - row_max) - log_sum). Their
// sum, the lse, would round log_sum away beside large logits. row_max is a logit near the largest.
// Both are kLowest for a query that keeps nothing.
template <typename Real>
constexpr Real kLowest = sizeof(Real) == 4 ? -FLT_MAX : -DBL_MAX;

// What every kernel is told, whichever engine it belongs to.
struct Problem {
  DType dtype;
  int batch;
  Tensor query, key, value, out, log_sum, row_max;
  Divisor group;  // the query heads that share a key head
  Masking masking;
  Scores scores;
  double scale;  // positive
  bool allow_tf32, reproducible;
  bool accumulates;  // as all of its results do
  // Split-K, a power of two. The last batch axis has this size, and its entries take turns at
  // tiles.
  int splits;

  JSA_INLINE int key_head(int query_head) const { return query_head / group; }
};

struct Gradients {
  Tensor d_out, d_lse, d_query, d_key, d_value;
  Divisor heads_per_d_key;  // query heads
  // Sums, for those that are wanted.
  Table d_bias, d_sparse_bias;
  Table row_sums;  // for each query, of its `row_term`s
  // The call only measures the row sums of the logits' gradient, in the pass by query.
  bool only_measures;

  JSA_INLINE bool any_of_scores() const { return d_bias || d_sparse_bias || row_sums; }

  // Unless the call only measures, a pair's share of the ALiBi slope's gradient.
  template <typename Real>
  JSA_INLINE Real row_term(Real d_logit, Real distance) const {
    return only_measures ? d_logit : -d_logit * distance;
  }
};

struct AttentionParams : Problem {
  TileLists by_query;
};

// d_key and d_value may have more heads than key: each then sums a split of its group.
struct BackwardParams : AttentionParams, Gradients {
  TileLists by_key;
};

// Forward mode. The outputs are operands, and so are the tangents of query, key and value.
struct TangentParams : AttentionParams {
  Tensor d_query, d_key, d_value, d_out, d_lse;
};

// For the gathering kernels, and optional: the lines, longest first, and how many are far longer
// than the rest.
struct LineOrder {
  Table lines;
  int heavy;
};

struct RowParams : Problem {
  RowLists by_query;
  LineOrder query_order;
  // If positive, the forward pass only renews log_sum and row_max, where |row_max| is above this.
  float renews_above;
};

struct RowBackwardParams : RowParams, Gradients {
  RowLists by_key;
  LineOrder key_order;
  // What the pass by query leaves for the other: row_max, log_sum, delta and a spare number.
  Tensor totals;
};

enum class StepKind { kSddmm, kSpmm, kSoftmax, kSoftmaxTangent };

// One of the three steps. Dense operands have one head; values are [batch, entries, 1, block].
struct StepParams {
  DType dtype;
  int batch;
  RowLists lists;
  // sddmm: a, b. spmm: values, b. softmax: values, twice. Its tangent: weights, a direction.
  Tensor first, second, result;
  double scale;
};

// Makes the lists by key from `lists`. The results have the same matrices.
struct TransposeParams {
  RowLists lists;
  int64_t matrices;
  int num_lines;
  int32_t *offsets, *indices, *places;
};

}  // namespace jsa

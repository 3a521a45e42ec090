// What a handler hands to a launcher: plain structs, free of XLA, usable on host and device.
#pragma once

#include "common/arrays.h"

namespace jsa {

// The keywords that drop pairs at run time; masking.h applies them. Their tables are indexed by
// place (see Tensor::addresses), and padded to whole tiles.
struct Masking {
  static constexpr int kMaxMatrices = 3;

  struct Side {
    BitMatrix matrices[kMaxMatrices];
    Table codes;    // for tiles: a TileCode for each that the plan lists
    Table indices;  // for the gathering kernels: replaces the plan's; see cuda/gathered/walk.cuh
  };

  bool is_causal;   // compares places, not tokens
  bool by_program;  // the score program drops pairs, in the tiles and blocks marked as partial
  int num_matrices;
  Table key_mask;       // a bit for each key. An excluded key, even NaN, must affect no result
  Table ranges;         // two rows: each query's first position, and the one after its last
  Table key_positions;  // what the ranges are compared with; if empty, the keys' places
  Table query_ids, key_ids;
  Side by_query, by_key;
  const uint32_t* quarter_bits;  // the bit masks of the tile codes below kWhole

  JSA_INLINE const Side& side(Axis own) const { return own == Axis::kQuery ? by_query : by_key; }
  JSA_INLINE bool any_arrays() const {
    return num_matrices || key_mask || ranges || query_ids || by_program;
  }
};

struct ScoreProgram;

// What turns products into weights. Its floats are float32, or float64 for float64 inputs.
struct Scores {
  Table scale;    // a traced scale, which overrides Problem::scale
  Table offsets;  // the first query's row in a row plan
  Table sinks;
  const ScoreProgram* program;  // in host memory, or null
  double boost;                 // for the weights that survive dropout: 1 / (1 - rate)
  bool keys_fall;               // a query's tiles are taken from the last to the first
};

// Edge features: what an entry of a row plan adds to its key and to its value. Each table has a row
// for each place in the value layout, and any may be empty.
struct Edges {
  Table key, value;
  Table key_tangent, value_tangent;
  // Cleared first, and then added to by the pass by key. So they have a matrix for each of the
  // plan's matrices and each key head. The two may be one buffer.
  Table d_key, d_value;
  bool gradients_are_wide;  // they have the accumulators' type, not the inputs'

  bool any() const { return key || value; }
};

// A query's softmax is saved as two numbers: a weight is exp((logit - row_max) - log_sum). Their
// sum, the lse, would round log_sum away beside large logits. row_max is a logit near the largest.
// Both are kLowest for a query that keeps nothing.
template <typename Real>
constexpr Real kLowest = sizeof(Real) == 4 ? -FLT_MAX : -DBL_MAX;

struct AttentionState {
  Tensor out, log_sum, row_max;
};

// What every kernel is told, whichever engine it belongs to.
struct Problem : AttentionState {
  DType dtype;
  int batch;
  Tensor query, key, value;
  Divisor group;  // the query heads that share a key head
  Masking masking;
  Scores scores;
  const Edges* edges;  // in host memory
  double scale;        // positive
  bool allow_tf32, reproducible;
  bool accumulates;  // see Tensor::accumulates; it holds for all results or for none
  // The key is also the value. Their gradients are added later, so a kernel may put both in d_key.
  bool value_is_key;
  bool on_amx;  // a CPU's tiles multiply there

  JSA_INLINE int key_head(int query_head) const { return query_head / group; }
};

struct Gradients {
  Tensor d_out, d_lse, d_query, d_key, d_value;
  Divisor heads_per_d_key;  // query heads
  // The call computes only its program's sums, in the pass by query, and no other gradient. In any
  // other call, the pass by key computes the sums.
  bool only_measures;
  bool has_delta;  // for a GPU's tiles: dot(d_out, out) has already been taken from d_lse
};

struct AttentionParams : Problem {
  TileLists by_query;
};

// d_key and d_value may have more heads than key. Each then sums over a subset of a GQA group.
struct BackwardParams : AttentionParams, Gradients {
  TileLists by_key;
};

// The inputs' tangents. One with no data is zero, but a GPU's tile kernels need all three.
struct Direction {
  Tensor query, key, value;
};

// Forward mode. Problem's out, log_sum and row_max are operands, saved by the forward pass.
struct Tangents {
  Direction along;
  // Except on a GPU's tiles, d_out has the accumulators' type, and for 16-bit inputs `wide_out` is
  // the output once more, not rounded.
  Tensor d_out, d_lse, wide_out;
};

struct TangentParams : AttentionParams, Tangents {};

// Forward mode of the backward pass, with the outputs' gradients held fixed. The results are those
// of Gradients, and `totals` stands in for the outputs and d_lse.
struct SecondOrder {
  enum Column { kRowMax, kLogSum, kDelta, kLseTangent, kDeltaTangent, kColumns };

  Direction along;
  Tensor totals;
};

struct SecondOrderParams : BackwardParams, SecondOrder {};

// An optional order of work for the gathering kernels: the block rows, longest first. The first
// `heavy` are far longer than the rest.
struct BlockRowOrder {
  Table block_rows;
  int heavy;
};

struct RowParams : Problem {
  RowLists by_query, by_key;  // by_key is set only if a kernel reads it
  bool gathers_queries;       // see cuda/gathered/entries.cuh
  BlockRowOrder query_order;
  // If positive, the forward pass only recomputes log_sum and row_max, for the rows whose |row_max|
  // is above this. See renew_large_rows in cuda/handlers.cc.
  float renews_above;
};

struct RowBackwardParams : RowParams, Gradients {
  BlockRowOrder key_order;
  // From the pass by query to the pass by key: each query's row_max, log_sum, delta and padding.
  Tensor totals;
  // The row kernels run the pass by key. A gathering pass by query then writes `totals` as above,
  // and not in its own layout (see shifts_of in cuda/gathered/backward.cuh).
  bool keys_on_rows;
  float* key_sums;  // see KeySums in cuda/workspace.h
};

struct RowTangentParams : RowParams, Tangents {};
struct RowSecondOrderParams : RowParams, Gradients, SecondOrder {};

enum class StepKind { kSddmm, kSpmm, kSoftmax, kSoftmaxTangent };

// The parameters of sddmm, spmm or softmax.
// Dense operands have one head; stored values are [batch, entries, 1, block].
struct StepParams {
  DType dtype;
  int batch;
  RowLists lists;
  // The operands are (a, b) for sddmm, (values, b) for spmm, (values, values) for softmax, and
  // (weights, the values' tangent) for its tangent.
  Tensor first, second, result;
  double scale;
};

// Makes the lists by key from `lists`. The results have the same matrices.
struct TransposeParams {
  RowLists lists;
  int64_t matrices;
  int num_block_rows;
  int32_t *offsets, *indices, *places;
};

}  // namespace jsa

// Choosing each query's best keys; jax_sparse_attn/_frontend/select_keys.py defines their scores.
#pragma once

#include "common/params.h"

namespace jsa {

enum class Activation { kNone, kRelu, kSoftmax };

// No table is empty: one that the user left out has a single entry, which broadcasts.
struct SelectionParams {
  DType dtype;
  int batch;
  Tensor query, key;
  Activation activation;
  bool allow_tf32;
  Table scale;
  Table weights;  // a row for each query
  Table ranges;   // two rows: each query's first key, and the one after its last
  Table query_ids, key_ids, key_mask;
  Table chosen;  // the result: a matrix for each key head, with a row for each query
};

}  // namespace jsa

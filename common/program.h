// A score program as a call carries it: see jax_sparse_attn/_backends/compiled/program_code.py.
#pragma once

#include "common/operations.h"
#include "common/params.h"

namespace jsa {

constexpr int kDistanceMargin = 2 * kTile;

// The operations that are not arithmetic, with the leaves first. by_query and by_key are loads from
// a table with one entry for each place, padded to whole tiles. by_pair is a load at the pair's own
// row and column, from a table of floats whose columns are padded to a multiple of 8. by_distance
// is a load at column `query - key + x` of one row, which has kDistanceMargin more columns at each
// end.
// clang-format off
#define JSA_SPECIAL_OPERATIONS(X)                                                       \
  X(literal, , ) X(score, , ) X(direction, , ) X(query, , ) X(key, , ) X(place, , )     \
  X(cotangent, , ) X(cotangent_tangent, , )                                             \
  X(load, , ) X(by_query, , ) X(by_key, , ) X(by_distance, , ) X(by_pair, , )           \
  X(sum, , ) X(exact_sum, , ) X(convert, , ) X(bitcast, , ) X(select, , )
// clang-format on

#define JSA_ENUMERATOR(name, takes, result) k_##name,
enum class Code : int64_t { JSA_SPECIAL_OPERATIONS(JSA_ENUMERATOR) JSA_OPERATIONS(JSA_ENUMERATOR) };
#undef JSA_ENUMERATOR

// The last three are for tables only: they load as kFloat32 or kInt32.
enum class Type : int64_t {
  kFloat32,
  kFloat64,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kBFloat16,
  kFloat16,
  kBool
};

struct Operation {
  Code code;
  Type type;        // of its result; for a load, of its table
  int64_t args[3];  // earlier operations, or -1
  int64_t data;     // a literal's bits, or a table's number

  bool is_load() const { return code >= Code::k_load && code <= Code::k_by_pair; }
  bool is_sum() const { return code == Code::k_sum || code == Code::k_exact_sum; }
};

// Flags for the outputs that need an operation. One whose value is the same for all of a head's
// pairs has kOfHead alone.
enum Stage : uint8_t {
  kLogit = 1,
  kKeeps = 2,
  kSurvives = 4,
  kDerivative = 8,
  kSecondOrder = 16,
  kOfHead = 32
};

struct ScoreProgram {
  struct Outputs {
    int64_t logit, keeps, survives, derivative, gradient, gradient_tangent;  // operations, or -1
    int64_t only_measures, takes_maximum, ignores_values;
  } outputs;
  const Operation* operations;
  const uint8_t* stages;
  int num_operations;
  const Table* tables;  // those that are loaded, then those that are added to
  int num_tables;
};

}  // namespace jsa

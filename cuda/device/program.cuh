// The score program, as kernels see it. The ahead-of-time build uses NoProgram, the identity. NVRTC
// compiles the same kernels with a Program that _backends/compiled/cuda_source.py writes.
#pragma once

#include "common/program.h"
#include "common/scores.h"
#include "common/sums.h"
#include "cuda/device/fragment.cuh"

namespace jsa::cuda {

// A sum is a table that kernels add a term to for each pair, such as a bias's gradient. This says
// what the term's index depends on, so that terms for one entry can first be added in registers.
// kSeparable: the row depends only on the query and head, and the column only on the key.
// kBlock: likewise, and each aligned block of 16 x 16 pairs has one entry.
enum class Along { kQuery, kKey, kDiagonal, kSeparable, kBlock, kPair };

// Its error of 2^-11 is no more than that of weights rounded to 16 bits.
JSA_DEVICE float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Its functions take a Pair, the product of its query and key, and the scale.
struct NoProgram {
  // kOnlyMeasures: the backward pass makes only the sums. kTakesMaximum: the softmax saves each
  // row's exact maximum. kKeeps: the program masks pairs. kSurvives: it has dropout.
  static constexpr bool kIsCompiled = false, kOnlyMeasures = false, kTakesMaximum = false;
  static constexpr bool kChangesScores = false, kKeeps = false, kSurvives = false;
  static constexpr bool kReadsQuery = false, kReadsKey = false, kReadsPlace = false;
  // For a long program, kernels keep one copy of their step and roll loops, to compile faster.
  static constexpr bool kIsLong = false;
  static constexpr bool kIgnoresValues = false;  // the output's gradient is zero
  // Its derivative and its sums need only the logit's gradient, as those of a bias do.
  static constexpr bool kIsAdditive = true;
  static constexpr int kTables = 0, kSums = 0;  // the sums' tables are among the tables
  static constexpr int kPairTable = -1;         // a table read `by_pair`, or -1 if there is none
  using PairType = float;

  // A logit is `in_units` times `unit`, which the softmax folds into its exponent's factor.
  template <typename Real>
  JSA_DEVICE static Real unit(Real scale) {
    return scale;
  }

  template <typename Pair, typename Real>
  JSA_DEVICE static Real in_units(const Pair&, Real product, Real) {
    return product;
  }

  template <typename Pair>
  JSA_DEVICE static bool keeps(const Pair&) {
    return true;
  }

  template <typename Pair>
  JSA_DEVICE static bool survives(const Pair&) {
    return true;
  }

  // From the score's tangent to the logit's, or from the logit's gradient to the score's and to a
  // term for each sum.
  template <typename Pair, typename Real>
  JSA_DEVICE static Real derivative(const Pair&, Real, Real, Real direction, Real*) {
    return direction;
  }

  // In second order, `derivative` is forward mode's. This turns the logit's gradient and its
  // tangent into the score's, and makes the sums' terms. `direction` is the score's tangent.
  template <typename Pair, typename Real>
  JSA_DEVICE static void second_order(const Pair&, Real, Real, Real direction, Real& cotangent,
                                      Real& cotangent_tangent, Real* terms) {}

  JSA_DEVICE static constexpr Along along(int) { return Along::kPair; }

  // Adds a total to one of the sums, at this pair's entry. Only a sum along kPair needs the last
  // two arguments, the product and the scale.
  template <typename Pair, typename Real>
  JSA_DEVICE static void add(int, const Pair&, Real, Real = 0, Real = 0) {}
};

#ifdef __CUDACC_RTC__
#include "generated_program.cuh"
#else
using Program = NoProgram;
#endif

// The program at most masks pairs, so the optimisations of the kernels without one still apply.
constexpr bool kOnlyDrops =
    !(Program::kChangesScores || Program::kSurvives || Program::kSums || Program::kTakesMaximum);

// The pass of the row kernels that makes the sums.
constexpr Axis kSummedBy = Program::kOnlyMeasures ? Axis::kQuery : Axis::kKey;

// Every attention kernel's last argument.
struct Tables {
  Table table[greater(Program::kTables, 1)];
};

// The scale and the tables' matrices, for one example and query head.
template <typename Real>
struct HeadScores {
  Real scale;
  int matrices[greater(Program::kTables, 1)];  // of each table

  JSA_DEVICE static HeadScores of(const Problem& p, const Tables& tables, int batch, int head) {
    HeadScores scores;
    scores.scale = Program::kIsCompiled ? scale_of<Real>(p, batch) : Real(p.scale);
    JSA_UNROLL
    for (int n = 0; n < Program::kTables; ++n)
      scores.matrices[n] = tables.table[n].matrix(batch, head);
    return scores;
  }
};

// Dropout's factor for the surviving weights, 1 / (1 - rate).
template <typename Real>
JSA_DEVICE Real boost_of(const Problem& p) {
  return Program::kSurvives ? Real(p.scores.boost) : Real(1);
}

// What a program knows of one pair. `query` and `key` stay below the lengths rounded up to whole
// tiles. `place` is the pair's index in a row plan's value layout.
struct Pair {
  const Tables& tables;
  const int* matrices;
  int query, key, place;
  // On a tile's streamed axis, the distance from the thread's first column, which is even; else -1.
  // These are compile-time constants, which become the loads' immediate offsets.
  int query_step = -1, key_step = -1;
  int diagonal = 0;  // likewise: `query - key`, less that of the thread's first pair
  // If the kernel has preloaded the entry of Program::kPairTable, it is `staged`'s upper 16 bits.
  bool is_staged = false;
  uint32_t staged = 0;

  template <typename Stored>
  JSA_DEVICE auto load(int table, int row, int column) const {
    if constexpr (sizeof(Stored) == 2) {
      return widen<Stored>(uint32_t{__ldg(find<uint16_t>(table, row, column))} << 16);
    } else {
      using Bits = std::conditional_t<sizeof(Stored) == 1, uint8_t, Stored>;
      return +__ldg(find<Bits>(table, row, column));
    }
  }

  template <typename T>
  JSA_DEVICE T by_query(int table) const {
    return entry<T>(table, query, query_step);
  }

  template <typename T>
  JSA_DEVICE T by_key(int table) const {
    return entry<T>(table, key, key_step);
  }

  // The margins let all of a thread's loads share one clamped address.
  template <typename T>
  JSA_DEVICE T by_distance(int table, int first) const {
    const unsigned column = unsigned(query - key - diagonal) + first + (kDistanceMargin - kTile);
    const unsigned last = tables.table[table].columns - 2 * kTile - 1;
    return __ldg(opaque(start<T>(table) + lesser(column, last)) + (kTile + diagonal));
  }

  template <typename Stored>
  JSA_DEVICE float by_pair(int table) const {
    if (is_staged && table == Program::kPairTable) return widen<Stored>(staged);
    if (key_step < 0) return load<Stored>(table, query, key);
    using Two = std::conditional_t<sizeof(Stored) == 2, uint32_t, float2>;
    const Table& t = tables.table[table];
    const int column = lesser(key - key_step % 2, t.columns - 2);
    const Two two = __ldg(reinterpret_cast<const Two*>(find<Stored>(table, query, 0) + column));
    if constexpr (sizeof(Stored) == 2) {
      return widen<Stored>(key_step % 2 ? two & 0xFFFF0000 : two << 16);
    } else {
      return key_step % 2 ? two.y : two.x;
    }
  }

  template <typename Real>
  JSA_DEVICE void sum(int table, int row, int column, Real term) const {
    if (term != 0) add_atomically(*find<Real>(table, row, column), term);
  }

  template <typename Real>
  JSA_DEVICE void exact_sum(int table, int row, int column, Real term) const {
    if (term != 0) find<ExactSum<Real>>(table, row, column)->add(term);
  }

  // Converts the 16-bit float in the upper half of `bits`.
  template <typename Stored>
  JSA_DEVICE static float widen(uint32_t bits) {
    if (std::is_same_v<Stored, __half>) return float(bit_cast<__half>(uint16_t(bits >> 16)));
    return __uint_as_float(bits);
  }

  template <typename T>
  JSA_DEVICE T* find(int table, int row, int column) const {
    const Table& t = tables.table[table];
    T* const address = opaque(start<T>(table) + uint64_t{t.row(row)} * unsigned(t.columns));
    __builtin_assume(__isGlobal(address));
    return address + t.column(column);
  }

  // Reads 4-byte entries in twos: adjacent columns then make equal loads, and those merge.
  template <typename T>
  JSA_DEVICE T entry(int table, int index, int step) const {
    if (step < 0) return __ldg(start<T>(table) + unsigned(index));
    const T* const first = opaque(start<T>(table) + unsigned(index - step));
    if constexpr (sizeof(T) == 4) {
      const int2 two = __ldg(reinterpret_cast<const int2*>(first) + step / 2);
      return bit_cast<T>(step % 2 ? two.y : two.x);
    }
    return __ldg(first + step);
  }

  template <typename T>
  JSA_DEVICE T* start(int table) const {
    const Table& t = tables.table[table];
    return opaque(static_cast<T*>(t.data) + matrices[table] * (int64_t{t.rows} * t.columns));
  }

  // Stops the compiler from taking an address apart, and redoing its 64-bit sum for every load.
  template <typename T>
  JSA_DEVICE static T* opaque(T* address) {
    asm("" : "+l"(address));
    return address;
  }
};

}  // namespace jsa::cuda

// The program's sums over one fragment. Terms for the same table entry are added in registers and
// across the warp, so a table by token or by distance takes one atomic for every 16 or more terms.
#pragma once

#include "cuda/device/program.cuh"

namespace jsa::cuda {

// `Pairs` is as for StepScores.
template <typename Real, Axis kOwn, int kColumns, typename Pairs>
class FragmentSums {
  enum class Kind { kByRow, kByColumn, kByDiagonal, kByPair, kByRowsThatAgree };

  // A thread's columns, plus two: the diagonals of its lower row start eight columns earlier.
  static constexpr int kSlots = kColumns / 4 + 2;

 public:
  JSA_DEVICE FragmentSums(const Pairs& pairs, bool adds) : pairs_(pairs), adds_(adds) {}

  JSA_DEVICE void take(int entry, Real product, const Real* terms) {
    const int half = half_of(entry), column = entry / 4 * 2 + entry % 2;
    JSA_UNROLL
    for (int n = 0; n < Program::kSums; ++n) {
      if (kind(n) == Kind::kByPair) {
        add(n, pairs_.at(entry), terms[n], product);
      } else if (kind(n) == Kind::kByRowsThatAgree) {
        held_[n][entry] = terms[n];
      } else if (kind(n) == Kind::kByDiagonal) {
        partial_[n][column + 2 - 2 * half] += terms[n];
      } else {
        partial_[n][kind(n) == Kind::kByRow ? half : column] += terms[n];
      }
    }
  }

  // Reduces across lanes and adds to the tables. The whole warp must call it.
  JSA_DEVICE void finish() {
    JSA_UNROLL
    for (int n = 0; n < Program::kSums; ++n) {
      if (kind(n) == Kind::kByRow) finish_rows(n);
      if (kind(n) == Kind::kByColumn) finish_columns(n);
      if (kind(n) == Kind::kByDiagonal) finish_diagonals(n);
      if (kind(n) == Kind::kByRowsThatAgree) finish_held(n);
    }
  }

 private:
  JSA_DEVICE static constexpr Kind kind(int n) {
    const Along along = Program::along(n);
    if (along == Along::kPair) return Kind::kByPair;
    if (along == Along::kSeparable) return Kind::kByRowsThatAgree;
    if (along == Along::kDiagonal) return Pairs::kInOrder ? Kind::kByDiagonal : Kind::kByPair;
    if ((along == Along::kQuery) == (kOwn == Axis::kQuery)) return Kind::kByRow;
    // The rows of gathered queries may be of different heads.
    if (kOwn == Axis::kKey || Pairs::kInOrder) return Kind::kByColumn;
    return Program::kOnlyMeasures ? Kind::kByRowsThatAgree : Kind::kByPair;
  }

  // Stands in for a Pair, and only notes where its term would go.
  struct Probe : Pair {
    mutable int64_t address = 0;

    JSA_DEVICE void sum(int table, int row, int column, Real) const {
      address = reinterpret_cast<int64_t>(find<Real>(table, row, column));
    }
    JSA_DEVICE void exact_sum(int table, int row, int column, Real) const {
      sum(table, row, column, 0);
    }
  };

  // Whether both pairs' terms, in every lane, go to one and the same address.
  JSA_DEVICE static bool agree(int n, const Pair& first, const Pair& second) {
    const Probe a{first}, b{second};
    Program::add(n, a, Real(0)), Program::add(n, b, Real(0));
    return __all_sync(
        kAllLanes, (a.address == b.address) & (a.address == __shfl_sync(kAllLanes, a.address, 0)));
  }

  // With weights pooled over queries or summed over heads, all 16 rows usually go to one table row.
  JSA_DEVICE void finish_held(int n) {
    if (!agree(n, pairs_.in_first_column(0), pairs_.in_first_column(1))) {
      JSA_UNROLL
      for (int i = 0; i < kColumns / 2; ++i) add(n, pairs_.at(i), held_[n][i]);
      return;
    }
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) partial_[n][i / 4 * 2 + i % 2] += held_[n][i];
    JSA_UNROLL
    for (int first = 0; first < kColumns / 4; first += 8) {
      Real total = sum_over_rows(partial_[n] + first);
      const Pair pair = pairs_.in_first_row(own_column(first));
      if (agree(n, pair, pair)) {
        JSA_UNROLL
        for (int apart = 1; apart < 32; apart *= 2)
          total += __shfl_xor_sync(kAllLanes, total, apart);
        if (lane() > 0) total = 0;
      }
      add(n, pair, total);
    }
  }

  JSA_DEVICE void add(int n, const Pair& pair, Real total, Real product = 0) const {
    Program::add(n, pair, adds_ ? total : 0, product, pairs_.scale());
  }

  JSA_DEVICE void finish_rows(int n) const {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real total = sum_over_row(partial_[n][half]);
      add(n, pairs_.at(2 * half), lane() % 4 == 0 ? total : 0);
    }
  }

  JSA_DEVICE void finish_columns(int n) const {
    JSA_UNROLL
    for (int first = 0; first < kColumns / 4; first += 8) {
      const Real total = sum_over_rows(partial_[n] + first);
      add(n, pairs_.in_first_row(own_column(first)), total);
    }
  }

  // Shifts each row left by its index, which turns the diagonals into columns.
  JSA_DEVICE void finish_diagonals(int n) const {
    const int row = lane() / 4, column = lane() % 4 * 2, odd = row % 2;
    const auto held = [&](int slot, int e) {
      return slot < 0 || slot >= kSlots ? 0 : odd == e ? partial_[n][slot] : partial_[n][slot + 1];
    };
    JSA_UNROLL
    for (int first = 0; first < kSlots + 2; first += 8) {
      Real moved[8] = {};
      JSA_UNROLL
      for (int i = 0; i < lesser(8, kSlots + 2 - first); ++i) {
        const int e = i % 2, slot = first + i - e;
        const Real sent = column + (e ^ odd) < row ? held(slot, e) : held(slot - 2, e);
        moved[i] = __shfl_sync(kAllLanes, sent, (column + e + row) % 8 / 2, /*width=*/4);
      }
      add(n, pairs_.in_first_row(own_column(first) - 16), sum_over_rows(moved));
    }
  }

  // Of eight of a thread's columns, the one whose total `sum_over_rows` gives it.
  JSA_DEVICE static int own_column(int first) {
    const int slot = first + lane() / 4;
    return slot / 2 * 8 + lane() % 4 * 2 + slot % 2;
  }

  // Sums eight columns over the rows by reduce-scatter: in each round, half of the lanes take half
  // of the columns, so eight totals cost seven shuffles.
  JSA_DEVICE static Real sum_over_rows(const Real* columns) {
    Real sums[8];
    JSA_UNROLL
    for (int i = 0; i < 8; ++i) sums[i] = columns[i];
    JSA_UNROLL
    for (int count = 4; count > 0; count /= 2) {
      const bool upper = lane() & 4 * count;
      JSA_UNROLL
      for (int i = 0; i < count; ++i) {
        const Real low = sums[i], high = sums[i + count];
        sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, 4 * count);
      }
    }
    return sums[0];
  }

  const Pairs& pairs_;
  const bool adds_;
  Real partial_[greater(Program::kSums, 1)][kSlots] = {};
  Real held_[greater(Program::kSums, 1)][kColumns / 2];
};

}  // namespace jsa::cuda

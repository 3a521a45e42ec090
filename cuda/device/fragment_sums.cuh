// The program's sums over one fragment. Terms for the same table entry are added in registers and
// across the warp, so a table by token or by distance takes one atomic for every 16 or more terms.
#pragma once

#include "cuda/device/program.cuh"

namespace jsa::cuda {

// A thread's sums by row so far, for a kernel whose steps all have the same rows.
template <typename Real>
struct RowSums {
  Real partial[greater(Program::kSums, 1)][2] = {};
  bool is_last = false;  // this step adds them to the tables
};

// `Pairs` is as for StepScores.
template <typename Real, Axis kOwn, int kColumns, typename Pairs>
class FragmentSums {
  enum class Kind { kByRow, kByColumn, kByDiagonal, kByBlock, kByPair, kByRowsThatAgree };

  // A thread's columns, plus two: the diagonals of its lower row start eight columns earlier.
  static constexpr int kSlots = kColumns / 4 + 2;
  // A warp adds 32 columns' totals at once. An atomic that may be skipped is a branch, so all are
  // computed before the first is added, or each would wait for its own shuffles.
  static constexpr int kRounds = kColumns / 32;
  static constexpr bool kHoldsPairs = Program::kIsLong || Pairs::kCarriesSums;

 public:
  JSA_DEVICE FragmentSums(const Pairs& pairs, bool adds) : pairs_(pairs), adds_(adds) {
    // Unlike 0, the compiler may drop -0 from a sum.
    JSA_UNROLL
    for (int i = 0; i < Program::kSums * kSlots; ++i) partial_[i / kSlots][i % kSlots] = -Real(0);
  }

  JSA_DEVICE void take(int entry, Real product, const Real* terms) {
    const int half = half_of(entry), column = entry / 4 * 2 + entry % 2;
    products_[entry] = product;
    JSA_UNROLL
    for (int n = 0; n < Program::kSums; ++n) {
      if (kind(n) == Kind::kByPair && !kHoldsPairs) {
        add(n, pairs_.at(entry), terms[n], product);
      } else if (kind(n) == Kind::kByPair || kind(n) == Kind::kByRowsThatAgree) {
        held_[n][entry] = terms[n];
      } else if (kind(n) == Kind::kByDiagonal) {
        partial_[n][column + 2 - 2 * half] += terms[n];
      } else if (kind(n) == Kind::kByBlock) {
        partial_[n][entry / 8] += terms[n];
      } else {
        partial_[n][kind(n) == Kind::kByRow ? half : column] += terms[n];
      }
    }
  }

  // Reduces across lanes and adds to the tables. The whole warp must call it.
  JSA_DEVICE void finish(RowSums<Real>* rows) {
    JSA_UNROLL
    for (int n = 0; n < Program::kSums; ++n) {
      if (kind(n) == Kind::kByRow) finish_rows(n, rows);
      if (kind(n) == Kind::kByColumn) finish_columns(n);
      if (kind(n) == Kind::kByDiagonal) finish_diagonals(n);
      if (kind(n) == Kind::kByBlock) finish_blocks(n);
      if (kind(n) == Kind::kByRowsThatAgree) finish_pooled(n);
      if (kind(n) == Kind::kByPair && kHoldsPairs) finish_pairs(n);
    }
  }

 private:
  JSA_DEVICE static constexpr Kind kind(int n) {
    const Along along = Program::along(n);
    if (along == Along::kPair) return Kind::kByPair;
    if (along == Along::kBlock && Pairs::kInOrder) return Kind::kByBlock;
    if (along == Along::kBlock || along == Along::kSeparable) return Kind::kByRowsThatAgree;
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

  JSA_DEVICE static int64_t address_of(int n, const Pair& pair) {
    const Probe probe{pair};
    Program::add(n, probe, Real(0));
    return probe.address;
  }

  JSA_DEVICE static bool is_in_all_lanes(int64_t address) {
    int matches;
    __match_all_sync(kAllLanes, address, &matches);
    return matches;
  }

  JSA_DEVICE void add(int n, const Pair& pair, Real total, Real product = 0) const {
    Program::add(n, pair, adds_ ? total : 0, product, pairs_.scale());
  }

  JSA_DEVICE void finish_pairs(int n) {
    if constexpr (Pairs::kCarriesSums) {
      if (!pairs_.carry(n, held_[n])) return;
    }
    add_in_a_loop(n);
  }

  // An atomic for each entry. Each is a branch, and hundreds of those take minutes to compile.
  JSA_DEVICE void add_in_a_loop(int n) const {
    // Copies, since an index known only at run time moves its whole object to local memory.
    Real terms[kColumns / 2], products[kColumns / 2];
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) terms[i] = held_[n][i], products[i] = products_[i];
    JSA_LOOP
    for (int first = 0; first < kColumns / 2; first += 4) {
      JSA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Pair pair = pairs_.in_own_row(half_of(i), 2 * first + fragment_column(i));
        add(n, pair, terms[first + i], products[first + i]);
      }
    }
  }

  // With weights pooled over queries or summed over heads, all 16 rows usually go to one table row.
  JSA_DEVICE void finish_pooled(int n) {
    const int64_t upper = address_of(n, pairs_.in_own_row(0, 0)),
                  lower = address_of(n, pairs_.in_own_row(1, 0));
    if (!is_in_all_lanes(upper) || __any_sync(kAllLanes, upper != lower)) {
      if (Program::kIsLong) return add_in_a_loop(n);
      JSA_UNROLL
      for (int i = 0; i < kColumns / 2; ++i) add(n, pairs_.at(i), held_[n][i]);
      return;
    }
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) partial_[n][i / 4 * 2 + i % 2] += held_[n][i];
    Real totals[kRounds];
    bool are_pooled[kRounds], is_any_pooled = false;
    JSA_UNROLL
    for (int r = 0; r < kRounds; ++r) {
      totals[r] = sum_over_rows(partial_[n] + 8 * r);
      are_pooled[r] = is_in_all_lanes(address_of(n, pairs_.in_first_row(own_column(8 * r))));
      is_any_pooled |= are_pooled[r];
    }
    JSA_UNROLL
    for (int r = 0; is_any_pooled && r < kRounds; ++r) {
      Real whole = totals[r];
      JSA_UNROLL
      for (int apart = 1; apart < 32; apart *= 2) whole += __shfl_xor_sync(kAllLanes, whole, apart);
      if (are_pooled[r]) totals[r] = lane() == 0 ? whole : 0;
    }
    add_columns(n, totals);
  }

  JSA_DEVICE void finish_blocks(int n) const {
    Real by_block[8] = {};
    memcpy(by_block, partial_[n], kColumns / 16 * sizeof(Real));
    const Real total = sum_over_row(sum_over_rows(by_block));
    add(n, pairs_.in_first_row(lane() / 4 * 16 % kColumns), lane() % 4 == 0 ? total : 0);
  }

  JSA_DEVICE void finish_rows(int n, RowSums<Real>* rows) {
    if (rows) {
      JSA_UNROLL
      for (int half = 0; half < 2; ++half)
        partial_[n][half] = rows->partial[n][half] += partial_[n][half];
      if (!rows->is_last) return;
    }
    const Real totals[] = {sum_over_row(partial_[n][0]), sum_over_row(partial_[n][1])};
    JSA_UNROLL
    for (int half = 0; half < 2; ++half)
      add(n, pairs_.at(2 * half), lane() % 4 == 0 ? totals[half] : 0);
  }

  JSA_DEVICE void finish_columns(int n) const {
    Real totals[kRounds];
    JSA_UNROLL
    for (int r = 0; r < kRounds; ++r) totals[r] = sum_over_rows(partial_[n] + 8 * r);
    add_columns(n, totals);
  }

  JSA_DEVICE void add_columns(int n, const Real (&totals)[kRounds]) const {
    JSA_UNROLL
    for (int r = 0; r < kRounds; ++r) add(n, pairs_.in_first_row(own_column(8 * r)), totals[r]);
  }

  // Diagonal d has the entries whose column less row is d. Slot 2j of a thread is on diagonal
  // 8 (j - 1) + offset, and slot 2j + 1 on the next. Each step adds up twice as many rows.
  JSA_DEVICE void finish_diagonals(int n) const {
    constexpr int kEights = 4 * (kRounds + 1);
    const int own = lane(), row = own / 4, quarter = own % 4, offset = 2 * quarter - row;
    const auto slot = [&](int i) { return i < 0 || i >= kSlots ? 0 : partial_[n][i]; };
    const auto lane_at = [&](int flip, int right) {
      return 4 * (row ^ flip) + (quarter + right) % 4;
    };
    // The odd slots are on the diagonals of the neighbouring row's even ones.
    Real of_two[kEights + 1] = {};
    JSA_UNROLL
    for (int j = 0; j <= kSlots / 2; ++j) {
      const Real sent = row % 2 == 0 && quarter == 3 ? slot(2 * j - 1) : slot(2 * j + 1);
      of_two[j + 1] = slot(2 * j) + __shfl_sync(kAllLanes, sent, lane_at(1, row % 2 ? 3 : 0));
    }
    // Now entry k is on diagonal 8 (k - 2) + offset mod 8. Four lanes reduce-scatter each residue.
    const auto entry = [&](int k) { return offset < 0 ? of_two[k + 1] : of_two[k]; };
    const auto exchange = [](Real low, Real high, bool is_upper, int other) {
      return (is_upper ? high : low) + __shfl_sync(kAllLanes, is_upper ? low : high, other);
    };
    Real totals[kRounds + 1];
    JSA_UNROLL
    for (int k = 0; k < kEights; k += 4) {
      const auto of_four = [&](int first) {
        return exchange(entry(first), entry(first + 1), row & 2, lane_at(2, row & 2 ? 3 : 1));
      };
      totals[k / 4] =
          exchange(of_four(k), k + 2 <= kSlots / 2 ? of_four(k + 2) : 0, row & 4, lane_at(4, 2));
    }
    JSA_UNROLL
    for (int r = 0; r <= kRounds; ++r)
      add(n, pairs_.in_first_row(32 * r + 8 * (row / 2 - 2) + (offset & 7)), totals[r]);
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
  Real partial_[greater(Program::kSums, 1)][kSlots];
  Real held_[greater(Program::kSums, 1)][kColumns / 2], products_[kColumns / 2];
};

}  // namespace jsa::cuda

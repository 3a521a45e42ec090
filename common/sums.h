// Adds to a table's gradient from many threads at once.
#pragma once

#include "common/arithmetic.h"

namespace jsa {

template <typename Real>
JSA_INLINE void add_atomically(Real& target, Real value) {
#ifdef __CUDA_ARCH__
  atomicAdd(&target, value);
#else
  Real before, after;
  __atomic_load(&target, &before, __ATOMIC_RELAXED);
  do {
    after = before + value;
  } while (!__atomic_compare_exchange(&target, &before, &after, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED));
#endif
}

// A sum that does not depend on the order of its terms, since nothing is rounded until the end.
// Each term is split at fixed powers of two into 24-bit digits, and each digit is added to its own
// bin: a double, which holds the sum of 2^29 of them exactly.
template <typename Real>
class ExactSum {
 public:
  JSA_INLINE void add(Real term) {
    if (!(fabs(term) < INFINITY)) return add_atomically<double>(bins_[0], term);
    // No library call and no division: in a kernel, a subroutine would stall the tensor cores.
    const int exponent = static_cast<int>(bit_cast<uint64_t>(double{term}) >> 52 & 0x7FF) - 1023;
    double rest = term;
    JSA_LOOP
    for (int bin = (exponent - kFinest) / kBinBits; bin >= 0 && rest != 0; --bin) {
      const int unit = kFinest + bin * kBinBits;
      const double digit = trunc(rest * power_of_two(-unit)) * power_of_two(unit);
      add_atomically(bins_[bin], digit);
      rest -= digit;
    }
  }

  // Call after the last `add`. Leaves the sum, as a Real, in this object's first bytes.
  JSA_INLINE void finish() {
    double total = 0;
    for (const double bin : bins_) total += bin;
    const Real rounded = total;
    memcpy(bins_, &rounded, sizeof(Real));
  }

 private:
  // EXACT_SUM_BYTES in table_gradients.py follows from these.
  static constexpr int kBinBits = 24, kFinest = sizeof(Real) == 4 ? -149 : -1022;
  static constexpr int kBins = sizeof(Real) == 4 ? 12 : 86;

  JSA_INLINE static double power_of_two(int exponent) {
    return bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
  }

  double bins_[kBins];
};

}  // namespace jsa

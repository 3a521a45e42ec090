// The best of a stream of scored keys, in memory that does not grow with the stream.
#pragma once

#include "cpu/packing.h"

namespace jsa::cpu::JSA_ISA {

// Keys that beat a threshold wait in a list. When it is full, the `count` best stay, and the worst
// of those becomes the threshold. Keys arrive and stay in rising order, so ties go to the first.
template <typename Real>
class BestKeys {
 public:
  // A score as an integer of the same order, which can be bisected.
  using Rank = typename Simd<Real>::Integer;
  using Ranks = typename Simd<Real>::Integers;
  static constexpr Rank kDropped = Rank(uint64_t{1} << (8 * sizeof(Rank) - 1));

  static int capacity(int count) { return 2 * count + kPanel<Real>; }

  // NaN ranks with infinity, and -infinity with the lowest number.
  JSA_INLINE static Ranks ranks_of(Vector<Real> scores) {
    scores = scores != scores ? splat<Real>(kInfinity) : scores;
    const Ranks bits = (Ranks)(scores < kLowest<Real> ? splat(kLowest<Real>) : scores);
    const Ranks magnitude = bits & ~kDropped;
    return bits < 0 ? -magnitude : magnitude;
  }

  // `ranks` and `keys` each have room for `capacity(count)` entries.
  BestKeys(int count, Rank* ranks, int32_t* keys) : count_(count), ranks_(ranks), keys_(keys) {}

  // Offers the panel of keys that starts at `first_key`.
  void add(const Rank* ranks, int first_key) {
    const Rank threshold = threshold_;
    if (count_above(ranks, kPanel<Real>, threshold) == 0) return;
    int size = size_;
    for (int lane = 0; lane < kPanel<Real>; ++lane) {
      ranks_[size] = ranks[lane], keys_[size] = first_key + lane;
      size += ranks[lane] > threshold;
    }
    if ((size_ = size) > 2 * count_) keep_best();
  }

  // Writes the best keys in rising order, and pads them with -1.
  void store(int32_t* chosen, int length) {
    if (size_ > count_) keep_best();
    for (int n = 0; n < length; ++n) chosen[n] = n < size_ ? keys_[n] : -1;
  }

 private:
  JSA_INLINE static int count_above(const Rank* ranks, int size, Rank threshold) {
    int count = 0;
    for (int n = 0; n < size; ++n) count += ranks[n] > threshold;
    return count;
  }

  void keep_best() {
    // The lowest threshold that fewer than count_ keys beat.
    for (Rank high = ~kDropped; threshold_ < high;) {
      const Rank middle = (threshold_ & high) + ((threshold_ ^ high) >> 1);
      if (count_above(ranks_, size_, middle) < count_) {
        high = middle;
      } else {
        threshold_ = middle + 1;
      }
    }
    const Rank threshold = threshold_;
    int ties = count_ - count_above(ranks_, size_, threshold), kept = 0;
    for (int n = 0, size = size_; n < size; ++n) {
      const Rank rank = ranks_[kept] = ranks_[n];
      keys_[kept] = keys_[n];
      ties -= rank == threshold;
      kept += (rank > threshold) | ((rank == threshold) & (ties >= 0));
    }
    size_ = kept;
  }

  int count_, size_ = 0;
  Rank threshold_ = kDropped;
  Rank* ranks_;
  int32_t* keys_;
};

}  // namespace jsa::cpu::JSA_ISA

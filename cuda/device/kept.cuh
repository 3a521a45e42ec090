// Which of a fragment's entries are kept, by a tile's mask or by dropout.
#pragma once

#include "common/masking.h"
#include "cuda/device/fragment.cuh"

namespace jsa::cuda {

// One bit for each of a thread's entries in a fragment of kColumns scores.
template <int kColumns>
class KeptEntries {
 public:
  KeptEntries() = default;
  JSA_DEVICE KeptEntries(uint32_t upper, uint32_t lower) : bits_{upper, lower} {}
  JSA_DEVICE explicit KeptEntries(const Words<kColumns / 32> (&rows)[2])
      : bits_{own_bits(rows[0]), own_bits(rows[1])} {}

  template <Axis kOwn>
  JSA_DEVICE void load(const Masking& masking, const TileMask& mask, Origin at) {
    take([&](int half) {
      return kept_words<kOwn, kColumns / 32>(
          masking, mask, {at.batch, at.head, at.own + fragment_row(half), at.streamed});
    });
    if (!mask.by_pair) return;
    for_each_comparison<kOwn>(
        masking, at.batch, [&](auto own_number, const int32_t* streamed, auto keeps) {
          // Most warps lie within one segment, so all 16 rows have the same mask, and one ballot
          // makes 32 columns of it.
          const int own = own_number(at.own + lane() % 16);
          if (__any_sync(kAllLanes, own != __shfl_sync(kAllLanes, own, 0))) {
            return compare(at, own_number, streamed, keeps);
          }
          Words<kColumns / 32> row;
          JSA_UNROLL
          for (int w = 0; w < kColumns / 32; ++w) {
            const int number = __ldg(streamed + at.streamed + 32 * w + lane());
            row.word[w] = __ballot_sync(kAllLanes, keeps(own, number));
          }
          keep_columns(row.word);
        });
  }

  // `load` for a tile that has only the plan's bit mask, in a third of the instructions.
  JSA_DEVICE void load_plan_bits(const uint32_t* bits, int own_start, int stream_start) {
    bits += (own_start % kTile + fragment_row(0)) * kWordsPerRow;
    bits += kColumns == kTile ? 0 : stream_start % kTile / 32;
    take([&](int half) {
      return *reinterpret_cast<const Words<kColumns / 32>*>(bits + half * 8 * kWordsPerRow);
    });
  }

  // Drops the columns whose bit in `words` is clear.
  JSA_DEVICE void keep_columns(const uint32_t* words) {
    Words<kColumns / 32> row;
    JSA_UNROLL
    for (int w = 0; w < kColumns / 32; ++w) row.word[w] = words[w];
    const uint32_t bits = own_bits(row);
    bits_[0] &= bits, bits_[1] &= bits;
  }

  // Likewise for the rows.
  JSA_DEVICE void keep_rows(uint32_t word) {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) bits_[half] &= 0u - (word >> fragment_row(half) & 1);
  }

  // Drops the entries for which `keeps(entry)` is false.
  template <typename Keeps>
  JSA_DEVICE void narrow(Keeps keeps) {
    JSA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      if (!keeps(i)) bits_[half_of(i)] &= ~bit_of(i);
    }
  }

  JSA_DEVICE bool has(int entry) const { return bits_[half_of(entry)] & bit_of(entry); }

  JSA_DEVICE bool any_in_warp() const { return __any_sync(kAllLanes, bits_[0] | bits_[1]); }

  template <typename Real>
  JSA_DEVICE void drop_others(Real (&entries)[kColumns / 2], float stand_in = -INFINITY) const {
    for_each_other([&](int i) { entries[i] = stand_in; });
  }

  JSA_DEVICE void clear_others(uint32_t (&packed)[kColumns / 4]) const {
    for_each_other([&](int i) { packed[i / 2] &= i % 2 ? 0x0000FFFF : 0xFFFF0000; });
  }

 private:
  JSA_DEVICE static constexpr uint32_t bit_of(int entry) {
    return 1u << (entry / 4 % 4 * 8 + entry / 16 * 2 + entry % 2);
  }

  // Visits the dropped entries in bit order, so that one instruction sets several predicates.
  template <typename Visit>
  JSA_DEVICE void for_each_other(Visit visit) const {
    JSA_UNROLL
    for (int n = 0; n < 64; ++n) {
      const int half = n / 32, bit = n % 32;
      const int i = bit % 8 / 2 * 16 + bit / 8 * 4 + half * 2 + bit % 2;
      if (i < kColumns / 2 && !(bits_[half] & 1u << bit)) visit(i);
    }
  }

  // Packs this lane's bits of a row's mask into one word. It owns two columns in every eight.
  JSA_DEVICE static uint32_t own_bits(const Words<kColumns / 32>& row) {
    const int shift = lane() % 4 * 2;
    uint32_t bits = 0;
    JSA_UNROLL
    for (int w = 0; w < kColumns / 32; ++w) {
      bits |= __funnelshift_r(row.word[w], row.word[w], shift - 2 * w) & 0x03030303u << 2 * w;
    }
    return bits;
  }

  template <typename RowWords>
  JSA_DEVICE void take(RowWords row_words) {
    JSA_UNROLL
    for (int half = 0; half < 2; ++half) bits_[half] = own_bits(row_words(half));
  }

  template <typename OwnNumber, typename Keeps>
  JSA_DEVICE void compare(Origin at, OwnNumber own_number, const int32_t* streamed, Keeps keeps) {
    const int own[] = {own_number(at.own + fragment_row(0)), own_number(at.own + fragment_row(1))};
    const int2* const pairs = reinterpret_cast<const int2*>(streamed + at.streamed) + lane() % 4;
    JSA_UNROLL
    for (int j = 0; j < kColumns / 8; ++j) {
      const int2 pair = __ldg(pairs + 4 * j);
      const uint32_t bit = bit_of(4 * j);
      JSA_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (!keeps(own[half], pair.x)) bits_[half] &= ~bit;
        if (!keeps(own[half], pair.y)) bits_[half] &= ~(2 * bit);
      }
    }
  }

  uint32_t bits_[2] = {~0u, ~0u};
};

}  // namespace jsa::cuda

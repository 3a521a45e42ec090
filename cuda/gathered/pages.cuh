// Loads keys and values from pages. Eight 8-bit entries arrive where their 16-bit forms will lie,
// and the thread that copied them widens them in place, which is exact.
#pragma once

#include "cuda/gathered/copies.cuh"
#include "cuda/gathered/page_scales.cuh"

namespace jsa::cuda::gathered {

// Two of a word's 8-bit entries, its upper or its lower, as a pair of float16.
template <PageType kType>
JSA_DEVICE uint32_t to_float16(uint32_t word, bool is_upper) {
  uint32_t pair;
  if constexpr (kType == PageType::kFloat8) {
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(word >> 16 * is_upper)));
#else
    // The same fields in a float16 are 256 times too small. Only NaN's carry into the top exponent
    // bit.
    const uint32_t spread = __byte_perm(word, 0, is_upper ? 0x3424 : 0x1404);
    const uint32_t size = (spread & 0x7F007F00) >> 1;
    pair = (spread & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5C005C00));
#endif
  } else {
    // A byte plus 128, in the last bits of 1024, converts by a subtraction.
    pair = __byte_perm(word ^ 0x80808080, 0x64, is_upper ? 0x4342 : 0x4140);
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480));
  }
  return pair;
}

// Entries 2i and 2i + 1 of some 8-bit entries.
template <PageType kType>
JSA_DEVICE float2 widen_pair(const uint32_t* words, int i) {
  const auto two = bit_cast<Vector<__half, 2>>(to_float16<kType>(words[i / 2], i % 2));
  return {float(two.value[0]), float(two.value[1])};
}

// The counterpart of Source.
template <typename T>
class PageSource {
 public:
  JSA_DEVICE PageSource(const Tensor& slots, const PageType& type, int batch)
      : slots_(slots),
        type_(type),
        start_(static_cast<const char*>(slots.data) +
               (slots.row_index(slots.batch(batch), 0, 0) + threadIdx.x % 8 * 8) * entry_bytes()) {}

  JSA_DEVICE bool has_8_bits() const { return type_ != PageType::kAsQuery; }

  // `slots` is as in StepCopy.
  template <int kThreads, typename Tile, int kCount>
  JSA_DEVICE void start_copies(Tile& tile, const int (&slots)[kCount], int head) const {
    const auto each = [&](int bytes, auto copy) {
      JSA_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const char* const source = row(slots[i], head, bytes);
        JSA_UNROLL
        for (int column = 0; column < Tile::kColumns; column += 64) {
          copy(own_vector<kThreads>(tile, kThreads / 8 * i, column), source + bytes * column,
               slots[i], column + threadIdx.x % 8 * 8 < slots_.width);
        }
      }
    };
    if (has_8_bits()) {
      each(1, [](auto... x) { start_copy_or_clear<8>(x...); });
    } else {
      each(2, [](auto... x) { start_copy_or_clear(x...); });
    }
  }

  // Widens this thread's copies, if they have 8 bits.
  template <int kThreads, typename Tile>
  JSA_DEVICE void finish(Tile& tile) const {
    if (__builtin_expect(!has_8_bits(), true)) return;
    if (type_ == PageType::kFloat8) widen<kThreads, PageType::kFloat8>(tile);
    if (type_ == PageType::kInt8) widen<kThreads, PageType::kInt8>(tile);
  }

 private:
  JSA_DEVICE int entry_bytes() const { return has_8_bits() ? 1 : 2; }

  JSA_DEVICE const char* row(int slot, int head, int bytes) const {
    return start_ + head * slots_.pitch * bytes +
           uint64_t{unsigned(slots_.heads * slots_.pitch * bytes)} * unsigned(slot);
  }

  template <int kThreads, PageType kType, typename Tile>
  JSA_DEVICE static void widen(Tile& tile) {
    constexpr int kSlabs = Tile::kColumns / 64, kAll = Tile::kRows * 8 / kThreads * kSlabs;
    // Several loads go before the first store, which the compiler would not let them pass.
    constexpr int kAtOnce = gcd(kAll, 4);
    const auto own = [&](int n) {
      return __cvta_shared_to_generic(
          own_vector<kThreads>(tile, n / kSlabs * (kThreads / 8), n % kSlabs * 64));
    };
    JSA_UNROLL
    for (int first = 0; first < kAll; first += kAtOnce) {
      Vector<uint32_t, 4> given[kAtOnce];
      JSA_UNROLL
      for (int n = 0; n < kAtOnce; ++n)
        given[n] = *static_cast<Vector<uint32_t, 4>*>(own(first + n));
      JSA_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        Vector<uint32_t, 4> wide;
        JSA_UNROLL
        for (int i = 0; i < 4; ++i) wide.value[i] = in_16_bits<kType>(given[n].value, i);
        *static_cast<Vector<uint32_t, 4>*>(own(first + n)) = wide;
      }
    }
  }

  template <PageType kType>
  JSA_DEVICE static uint32_t in_16_bits(const uint32_t* words, int i) {
    if (std::is_same_v<T, __half>) return to_float16<kType>(words[i / 2], i % 2);
    const auto [low, high] = widen_pair<kType>(words, i);
    return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
  }

  template <int kThreads, typename Tile>
  JSA_DEVICE static uint32_t own_vector(Tile& tile, int down, int column) {
    return tile.address(threadIdx.x % kThreads / 8 + down % 8, threadIdx.x % 8) +
           Tile::offset(down / 8 * 8, column);
  }

  const Tensor& slots_;
  const PageType& type_;
  const char* const start_;
};

// The counterpart of TokenLoader.
template <typename Mma>
struct PageLoader {
  using Params = PagedParams;
  using Step = PagedStep<Mma::kStepRows>;
  using Scales = PageScales<typename Mma::T, Mma::kStepRows>;

  JSA_DEVICE PageLoader(const PagedParams& p, int batch)
      : keys(p.key, p.key_pages.type, batch), values(p.value, p.value_pages.type, batch) {}

  JSA_DEVICE static const auto& addresses(const Step& step) { return step.addresses; }

  const PageSource<typename Mma::T> keys, values;
};

}  // namespace jsa::cuda::gathered

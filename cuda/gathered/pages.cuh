// Loads keys and values from pages. Eight 8-bit entries arrive where their 16-bit forms will lie,
// and the thread that copied them widens them in place.
//
// Widening is exact. The keys' scales multiply their products, so that no logit loses accuracy. The
// values are rounded once they are scaled, as their weights are.
#pragma once

#include "cuda/gathered/copies.cuh"
#include "cuda/gathered/paged_walk.cuh"

namespace jsa::cuda::gathered {

// The two float8_e4m3fn in the lower half of `bytes`.
JSA_DEVICE float2 widen_float8(uint32_t bytes) {
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  constexpr float kFactor = 1;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(bytes)));
#else
  // The same fields in a float16 are 256 times too small. Only NaN's carry into the top exponent
  // bit.
  constexpr float kFactor = 256;
  const uint32_t spread = __byte_perm(bytes, 0, 0x1404), size = (spread & 0x7F007F00) >> 1;
  halves = (spread & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
#endif
  const auto two = bit_cast<Vector<__half, 2>>(halves);
  return {kFactor * float(two.value[0]), kFactor * float(two.value[1])};
}

// The counterpart of Source.
template <typename T>
class PageSource {
 public:
  JSA_DEVICE PageSource(const Tensor& slots, PageType type, int batch)
      : slots_(slots),
        type_(type),
        start_(slots.row<char>(batch, 0, 0) + threadIdx.x % 8 * 8),
        of_16_bits_(slots, batch) {}

  JSA_DEVICE bool has_8_bits() const { return type_ != PageType::kAsQuery; }

  template <int kThreads, typename Tile>
  JSA_DEVICE void start_copy(Tile& tile, int down, int slot, int head) const {
    if (!has_8_bits()) return of_16_bits_.start_copy<kThreads>(tile, down, slot, head);
    const char* const source =
        start_ + head * slots_.pitch +
        uint64_t{unsigned(slots_.heads * slots_.pitch)} * unsigned(greater(slot, 0));
    JSA_UNROLL
    for (int column = 0; column < Tile::kColumns; column += 64) {
      const bool inside = slot >= 0 && column + threadIdx.x % 8 * 8 < slots_.width;
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(
                       own_vector<kThreads>(tile, down, column)),
                   "l"(source + column), "r"(inside ? 8 : 0)
                   : "memory");
    }
  }

  // Widens this thread's copies, and multiplies those `down` rows below its first by `scale(down)`.
  template <int kThreads, typename Tile, typename Scale>
  JSA_DEVICE void rework(Tile& tile, Scale scale) const {
    const auto each = [&](auto widen) {
      JSA_UNROLL
      for (int down = 0; down < Tile::kRows; down += kThreads / 8) {
        const float factor = scale(down);
        JSA_UNROLL
        for (int column = 0; column < Tile::kColumns; column += 64) {
          auto& words = *static_cast<Vector<uint32_t, 4>*>(
              __cvta_shared_to_generic(own_vector<kThreads>(tile, down, column)));
          const Vector<uint32_t, 4> given = words;
          Vector<uint32_t, 4> wide;
          JSA_UNROLL
          for (int i = 0; i < 4; ++i) {
            const float2 two = widen(given.value, i);
            wide.value[i] = pack_pair<T>(factor * two.x, factor * two.y);
          }
          words = wide;
        }
      }
    };
    if (type_ == PageType::kFloat8) {
      each([](const uint32_t* words, int i) { return widen_float8(words[i / 2] >> i % 2 * 16); });
    } else if (type_ == PageType::kInt8) {
      each([](const uint32_t* words, int i) {
        const auto byte = [&](int n) { return float(int(words[i / 2] << (24 - 8 * n)) >> 24); };
        return float2{byte(i % 2 * 2), byte(i % 2 * 2 + 1)};
      });
    } else {
      each([](const uint32_t* words, int i) {
        const auto two = bit_cast<Vector<T, 2>>(words[i]);
        return float2{float(two.value[0]), float(two.value[1])};
      });
    }
  }

 private:
  template <int kThreads, typename Tile>
  JSA_DEVICE static uint32_t own_vector(Tile& tile, int down, int column) {
    return tile.address(threadIdx.x % kThreads / 8 + down % 8, threadIdx.x % 8) +
           Tile::offset(down / 8 * 8, column);
  }

  const Tensor& slots_;
  const PageType type_;
  const char* const start_;
  const Source of_16_bits_;
};

// The counterpart of TokenLoader.
template <typename Mma>
class PageLoader {
 public:
  using Params = PagedParams;
  using Step = PagedStep<Mma::kStepRows>;

  JSA_DEVICE PageLoader(const PagedParams& p, int batch, int key_head)
      : keys(p.key, p.key_pages.type, batch),
        values(p.value, p.value_pages.type, batch),
        scales_keys_(!PageScales(p.key_pages, batch, key_head).are_ones()),
        scales_values_(!PageScales(p.value_pages, batch, key_head).are_ones()) {}

  JSA_DEVICE static const auto& addresses(const Step& step) { return step.addresses; }

  template <typename Tile>
  JSA_DEVICE void finish_keys(Tile& tile) const {
    if (keys.has_8_bits()) keys.template rework<Mma::kThreads>(tile, [](int) { return 1.0f; });
  }

  template <typename Tile>
  JSA_DEVICE void finish_values(Tile& tile, const Step& step) const {
    if (!values.has_8_bits() && !scales_values_) return;
    values.template rework<Mma::kThreads>(tile, [&](int down) {
      return __shfl_sync(kAllLanes, step.value_scales[down / 32], down + threadIdx.x / 8);
    });
  }

  JSA_DEVICE void scale_products(float* products, const Step& step) const {
    if (!scales_keys_) return;
    JSA_UNROLL
    for (int n = 0; n < Mma::kStepRows / 4; ++n) {
      const int entry = n / 2 * 4 + n % 2;
      const float scale = __shfl_sync(kAllLanes, step.key_scales[n / 8], fragment_column(entry));
      products[entry] *= scale, products[entry + 2] *= scale;
    }
  }

  const PageSource<typename Mma::T> keys, values;

 private:
  const bool scales_keys_, scales_values_;
};

}  // namespace jsa::cuda::gathered

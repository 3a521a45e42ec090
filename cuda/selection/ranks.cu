// The Engines of ranks.cuh that every GPU can run.
#include "cuda/selection/ranks.cuh"

#include "cuda/general/products.cuh"

namespace jsa::cuda::selection {
namespace {

// A warp keeps its keys in registers through the loop over heads.
template <typename T_, int kHeadSize>
class HeldKeys {
 public:
  using T = T_;
  template <int kRows>
  using Tile = mma::SharedTile<kRows, kHeadSize>;
  static constexpr int kVectors = kHeadSize / 8, kBlocks = 2;

  JSA_DEVICE explicit HeldKeys(const Tile<128>& keys) {
    JSA_UNROLL
    for (int i = 0; i < 2 * kVectors; i += 2)
      keys.load_left(held_[i / 2], 16 * warp(), i / kVectors * kWarps, i % kVectors);
  }

  JSA_DEVICE void load_left(uint32_t (&left)[4], int, int fragment, int vector) const {
    memcpy(left, held_[(fragment * kVectors + vector) / 2], sizeof(left));
  }

  template <typename Copy>
  JSA_DEVICE void multiply(float (&products)[2][32], const Tile<64>& queries, Copy copy) const {
    copy();
    mma::a_bt<T>(products, *this, 0, queries);
  }

  JSA_DEVICE static void wait_for_loads() { mma::wait_for_loads(); }

 private:
  uint32_t held_[kVectors][4];
};

template <typename Products>
struct ForAnyShape {
  using T = typename Products::T;
  static constexpr int kFragments = 1, kQueries = Products::kChunk, kBlocks = 1;

  template <typename Load, typename Visit>
  JSA_DEVICE void run(const SelectionParams& p, QueryTile tile, int first_key, int head, int heads,
                      Load load, Visit visit) {
    for (const int last = head + heads - 1; head <= last; ++head) {
      typename Products::Fragment results[1];
      load(head);
      products.a_bt(results[0], {p.key, tile.batch, first_key + 16 * warp(), tile.key_head},
                    {p.query, tile.batch, tile.first_query, head}, /*active=*/true);
      mma::wait_for_loads();
      visit(head, results);
    }
  }

  Products products;
};

}  // namespace

cudaError_t rank_keys(const SelectionParams& p, const Chunk& chunk, const Launch& launch) {
  return with_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      if (p.key.width <= 64) return rank_with<OnTensorCores<HeldKeys<T, 64>>>(p, chunk, launch);
      if (p.key.width <= 128) return rank_with<OnTensorCores<HeldKeys<T, 128>>>(p, chunk, launch);
    } else if constexpr (sizeof(T) == 4) {
      if (!p.allow_tf32)
        return rank_with<ForAnyShape<general::Products<T, false>>>(p, chunk, launch);
    }
    return rank_with<ForAnyShape<general::Products<T, sizeof(T) < 8>>>(p, chunk, launch);
  });
}

}  // namespace jsa::cuda::selection

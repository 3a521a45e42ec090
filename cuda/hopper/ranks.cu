// The products of select_keys on wgmma. Three thread blocks share a multiprocessor, so one's sums
// over heads overlap the others' products.
#include "cuda/selection/ranks.cuh"

#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace jsa::cuda::hopper {
namespace {

template <typename T_, int kHeadSize>
class SharedKeys {
 public:
  using T = T_;
  template <int kRows>
  using Tile = SharedTile<kRows, kHeadSize>;
  static constexpr int kBlocks = 3;

  JSA_DEVICE explicit SharedKeys(const Tile<128>& keys) : keys_(keys) {}

  template <typename Copy>
  JSA_DEVICE void multiply(float (&products)[2][32], const Tile<64>& queries, Copy copy) const {
    start_a_bt<T>(products[0], keys_, 0, queries);
    start_a_bt<T>(products[1], keys_, 64, queries);
    copy();
    wait_for_products<0>();
    fence_registers(products[0]);
    fence_registers(products[1]);
  }

  JSA_DEVICE static void wait_for_loads() {
    wait_for_own_copies();
    __syncthreads();
  }

 private:
  const Tile<128>& keys_;
};

}  // namespace

cudaError_t rank_keys(const SelectionParams& p, const selection::Chunk& chunk,
                      const Launch& launch) {
  using selection::OnTensorCores, selection::rank_with;
  if (element_bytes(p.dtype) > 2 || p.key.width > 128)
    return selection::rank_keys(p, chunk, launch);
  const auto with_type = [&](auto element) {
    using T = decltype(element);
    return p.key.width <= 64 ? rank_with<OnTensorCores<SharedKeys<T, 64>>>(p, chunk, launch)
                             : rank_with<OnTensorCores<SharedKeys<T, 128>>>(p, chunk, launch);
  };
  return p.dtype == DType::kFloat16 ? with_type(__half{}) : with_type(__nv_bfloat16{});
}

}  // namespace jsa::cuda::hopper

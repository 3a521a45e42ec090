// The gathering kernels on wgmma: one warpgroup, for 64 owned rows.
#pragma once

#include "cuda/gathered/passes.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace jsa::cuda::hopper {

template <typename T_, int kHeadSize_>
struct Mma {
  using T = T_;
  static constexpr int kHeadSize = kHeadSize_, kRows = 64, kStepRows = kHeadSize <= 128 ? 64 : 32;
  static constexpr int kFragments = 1, kThreads = 128;
  static constexpr int kKeyStages = kHeadSize == 64 ? 2 : 1;
  // Blocks per multiprocessor: as many as its shared memory and registers have room for.
  static constexpr int blocks(gathered::Pass pass) {
    if (kHeadSize == 64)
      return pass == gathered::Pass::kForward || pass == gathered::Pass::kByQuery ? 4 : 3;
    return kHeadSize == 128 && pass == gathered::Pass::kForward ? 3 : 2;
  }
  // Owned rows stay in shared memory: ptxas 13.0 can overwrite a wgmma operand that a loop keeps in
  // registers and never changes.
  JSA_INLINE static constexpr bool holds(int) { return false; }
  template <int kHeight>
  using Tile = SharedTile<kHeight, kHeadSize>;

  template <int kOfAll>
  class Left {
   public:
    JSA_DEVICE Left(const Tile<kRows>& tile, int) : tile_(tile) {}

    JSA_DEVICE void start_times_transposed(float (&result)[1][kStepRows / 2],
                                           const Tile<kStepRows>& right) const {
      start_a_bt<T>(result[0], tile_, 0, right);
    }

   private:
    const Tile<kRows>& tile_;
  };

  template <int kSize>
  JSA_DEVICE static void start_add(float (&sums)[1][kSize], uint32_t (&left)[1][kStepRows / 4],
                                   const Tile<kStepRows>& right, int first_column) {
    start_add_a_b<T>(sums[0], left[0], right, first_column);
  }

  template <typename Multiply, typename Copy>
  JSA_DEVICE static void overlap(Multiply multiply, Copy copy) {
    multiply();
    copy();
  }

  template <int kPending, typename... Arrays>
  JSA_DEVICE static void wait(Arrays&... arrays) {
    wait_for_products<kPending>();
    (fence_registers(arrays[0]), ...);
  }

  JSA_DEVICE static void publish_copies() { fence_async_proxy(); }
};

}  // namespace jsa::cuda::hopper

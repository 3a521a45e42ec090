// The dynamic shared memory of a warp-specialised kernel.
#pragma once

#include "cuda/hopper/pipeline.cuh"

namespace jsa::cuda::hopper {

constexpr int kMaxSharedBytes = 227 * 1024;

// The block's shared memory, with its barriers initialised by `Storage::init`.
template <typename Storage>
JSA_DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kMaxSharedBytes);
  extern __shared__ __align__(1024) char shared_bytes[];
  Storage& storage = *reinterpret_cast<Storage*>(shared_bytes);
  if (threadIdx.x == 0) {
    storage.init();
    fence_async_proxy();
  }
  __syncthreads();
  return storage;
}

}  // namespace jsa::cuda::hopper

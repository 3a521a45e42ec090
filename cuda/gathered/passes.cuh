// The gathering kernels: attention over lists of small blocks, on tensor cores. Thread blocks are
// small and not warp-specialized: one's softmax overlaps the products of others on the same SM.
//
// Both passes take an Mma, which hides whether warps multiply by mma.sync (mma_sync.cuh) or by
// wgmma (hopper/gathered.cuh). Beside the sizes of its tiles, it has:
//   Left::start_times_transposed  starts result = owned rows @ streamed rows.T
//   start_add                     starts sums += packed registers @ streamed rows
//   overlap(multiply, copy)       calls both, in the order that lets them run together
//   wait<kPending>(arrays...)     waits for all but the latest kPending products
//   publish_copies()              makes finished copies visible to the products
#pragma once

#include "cuda/gathered/backward.cuh"
#include "cuda/gathered/forward.cuh"
#include "cuda/gathered/pages.cuh"

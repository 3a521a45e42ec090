// The tensor memory accelerator (TMA): tiles from global to shared memory, and sums back.
#pragma once

#ifndef __CUDACC_RTC__
#include <cuda.h>
#endif

#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/shared_tile.cuh"

namespace jsa::cuda::hopper {

struct TensorMaps {
  CUtensorMap query, key, value, d_out;
};

struct TileOrigin {
  int batch, place, head;
};

// Loads `map`'s box, which must have kRows rows, into the tile from `first_row` on.
template <int kRows, typename Tile>
JSA_DEVICE void load_box(Tile& tile, const CUtensorMap& map, TileOrigin origin, Barrier& barrier,
                         int first_row) {
  barrier.expect_bytes(kRows * Tile::kRowBytes * Tile::kSlabs);
  JSA_UNROLL
  for (int column = 0; column < Tile::kColumns; column += Tile::kSlabColumns) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(&tile) +
                                                     Tile::offset(first_row, column)),
        "l"(&map), "r"(column), "r"(origin.head), "r"(origin.place), "r"(origin.batch),
        "r"(barrier.address())
        : "memory");
  }
}

// A Box of reordered tokens: see `describe_tensor`. `token` counts through the batch.
struct BoxOrigin {
  int head, token, column_shift, row_shift;
};

template <typename Tile>
JSA_DEVICE void load_reordered_box(Tile& tile, const CUtensorMap& map, BoxOrigin origin,
                                   Barrier& barrier, int first_row) {
  JSA_UNROLL
  for (int column = 0; column < Tile::kColumns; column += Tile::kSlabColumns) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(&tile) +
                                                         Tile::offset(first_row, column)),
        "l"(&map), "r"(column), "r"(origin.head), "r"(origin.token), "r"(origin.column_shift),
        "r"(origin.row_shift), "r"(barrier.address())
        : "memory");
  }
}

template <typename Tile>
JSA_DEVICE void prefetch_box_to_l2(const CUtensorMap& map, TileOrigin origin) {
  JSA_UNROLL
  for (int column = 0; column < Tile::kColumns; column += Tile::kSlabColumns) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(column), "r"(origin.head), "r"(origin.place), "r"(origin.batch));
  }
}

template <typename Word, int kCount>
JSA_DEVICE void load_array(Word (&target)[kCount], const Word* source, Barrier& barrier) {
  barrier.expect_bytes(sizeof(target));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "n"(sizeof(target)), "r"(barrier.address())
      : "memory");
}

// Starts a TMA reduce-add of floats from shared to global memory.
JSA_DEVICE void start_reduce_add(float* target, const void* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
}

// Waits until this warp's reduce-adds have read their sources, which may then be overwritten.
JSA_DEVICE void wait_for_reduce_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

}  // namespace jsa::cuda::hopper

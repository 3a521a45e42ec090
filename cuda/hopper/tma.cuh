// The tensor memory accelerator (TMA): tiles from global to shared memory, and sums back.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "cuda/device/dispatch.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/shared_tile.cuh"
#include "cuda/launch.h"

namespace jsa::cuda::hopper {

// Describes `tensor` for loads of a Tile. What lies past its length or width arrives as zeros,
// which is how short sequences and small heads are padded.
//
// With runs, a box is one run, along a further axis that overlaps that of the tokens. That axis is
// as long as a run, so a box that is shifted along it loses just the places with no token.
// The map must start inside the tensor, or even a box that is out of bounds can fault.
template <typename Tile>
cudaError_t describe_tensor(CUtensorMap& map, const Tensor& tensor) {
  // Looked up at run time, so that the module loads on a machine with no driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;

  const cuuint64_t width = tensor.width, heads = tensor.heads, tokens = tensor.tokens;
  const cuuint64_t token_bytes = 2 * width * heads;
  const cuuint32_t run = tensor.run;
  const cuuint64_t sizes[] = {width, heads, tokens, cuuint64_t(tensor.batch.count), run};
  const cuuint64_t strides[] = {2 * width, token_bytes, token_bytes * tokens,
                                token_bytes * tensor.run_stride.value()};
  const cuuint32_t box[] = {Tile::kSlabColumns, 1, run ? 1u : Tile::kRows, 1, run},
                   steps[] = {1, 1, 1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, run ? 5 : 4, tensor.data, sizes, strides, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             Tile::kRowBytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

struct TensorMaps {
  CUtensorMap query, key, value, d_out;
};

template <typename Config>
cudaError_t describe_tensors(TensorMaps& maps, const Problem& p, const Tensor* d_out = nullptr) {
  JSA_RETURN_IF_ERROR(describe_tensor<typename Config::QueryTile>(maps.query, p.query));
  JSA_RETURN_IF_ERROR(describe_tensor<typename Config::KeyTile>(maps.key, p.key));
  JSA_RETURN_IF_ERROR(describe_tensor<typename Config::ValueTile>(maps.value, p.value));
  using OutTile = SharedTile<Config::QueryTile::kRows, Config::ValueTile::kColumns>;
  return d_out ? describe_tensor<OutTile>(maps.d_out, *d_out) : cudaSuccess;
}

struct TileOrigin {
  int batch, place, head;
};

// The kRows rows that `map` was described for, from the tile's `first_row` on.
template <int kRows, typename Tile>
JSA_DEVICE void load_box(Tile& tile, const CUtensorMap& map, TileOrigin origin, Barrier& barrier,
                         int first_row) {
  barrier.expect_bytes(2 * kRows * Tile::kColumns);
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

// One run of a map with runs: its entries from `shift` on, where entry 0 is at `origin`.
template <typename Tile>
JSA_DEVICE void load_run(Tile& tile, const CUtensorMap& map, TileOrigin origin, int shift,
                         Barrier& barrier, int first_row) {
  JSA_UNROLL
  for (int column = 0; column < Tile::kColumns; column += Tile::kSlabColumns) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(&tile) +
                                                         Tile::offset(first_row, column)),
        "l"(&map), "r"(column), "r"(origin.head), "r"(origin.place), "r"(origin.batch), "r"(shift),
        "r"(barrier.address())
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

// Adds floats in shared memory to global memory, in the background.
JSA_DEVICE void add_in_background(float* target, const void* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
}

// Waits until the additions that this warp started have read their sources.
JSA_DEVICE void wait_for_background_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

}  // namespace jsa::cuda::hopper

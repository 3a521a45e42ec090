// What the launchers of the Hopper tile kernels share.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/hopper/config.cuh"
#include "cuda/hopper/scheduler.cuh"

namespace jsa::cuda::hopper {

// Encodes the TMA descriptor that loads Tiles of `tensor`. What lies past its length or width
// arrives as zeros, which is how short sequences and small heads are padded.
//
// For reordered tokens, the batch joins the tokens' axis, and the last two axes are the columns and
// rows of a Box, which overlap it. They are as long as the box, so shifting it along them
// zero-fills just the places with no token. The map must start inside the tensor, or even a box
// that is out of bounds can fault.
template <typename Tile>
cudaError_t describe_tensor(CUtensorMap& map, const Tensor& tensor) {
  static const auto encode = JSA_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  if (!encode) return cudaErrorInsufficientDriver;

  struct Dimension {
    int64_t size, bytes;
    int loaded;
  };
  const int64_t head_bytes = 2 * tensor.pitch, token_bytes = head_bytes * tensor.heads;
  const int64_t examples = tensor.batch.count;
  const Box box = tensor.box;
  Dimension axes[5] = {{tensor.width, 2, Tile::kRowBytes / 2},
                       {tensor.heads, head_bytes, 1},
                       {tensor.tokens, token_bytes, Tile::kRows},
                       {examples, token_bytes * tensor.tokens, 1}};
  if (box.places()) {
    axes[2] = {examples * tensor.tokens, token_bytes, 1};
    axes[3] = {box.columns, token_bytes * box.column_stride, box.columns};
    axes[4] = {box.rows, token_bytes * box.row_stride, box.rows};
  }
  cuuint64_t sizes[5], strides[5];
  cuuint32_t loaded[5], steps[] = {1, 1, 1, 1, 1};
  for (int i = 0; i < 5; ++i)
    sizes[i] = axes[i].size, strides[i] = axes[i].bytes, loaded[i] = axes[i].loaded;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, box.places() ? 5 : 4, tensor.data, sizes,
             strides + 1, loaded, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             Tile::kRowBytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

template <typename Config>
cudaError_t describe_tensors(TensorMaps& maps, const Problem& p, const Tensor* d_out = nullptr) {
  JSA_RETURN_IF_ERROR(describe_tensor<typename Config::QueryTile>(maps.query, p.query));
  JSA_RETURN_IF_ERROR(describe_tensor<typename Config::KeyTile>(maps.key, p.key));
  JSA_RETURN_IF_ERROR(describe_tensor<typename Config::ValueTile>(maps.value, p.value));
  using OutTile = SharedTile<Config::QueryTile::kRows, Config::ValueTile::kColumns>;
  return d_out ? describe_tensor<OutTile>(maps.d_out, *d_out) : cudaSuccess;
}

// Clearing the counter is a launch of its own, which a short call would notice.
inline cudaError_t clear_counter_if_used(const Schedule& schedule, const Launch& launch) {
  if (schedule.num_items <= launch.multiprocessors) return cudaSuccess;
  return cudaMemsetAsync(launch.workspace.counter, 0, sizeof(int), launch.stream);
}

// To keep the build short, kInOrder is built only up to a head size. Wider heads take kFull.
template <template <typename, int, Variant> class Config, Variant kVariant, int kWidestInOrder>
struct InVariant {
  template <typename T, int kHeadSize>
  using Of = Config<T, kHeadSize,
                    kVariant == Variant::kBare
                        ? kVariant
                        : with_masking(kVariant == Variant::kFull || kHeadSize > kWidestInOrder)>;
};

// As `with_config`, but it also has head sizes 96 and 192, and picks the leanest variant.
template <template <typename, int, Variant> class Config, int kWidestInOrder, typename Body>
cudaError_t with_shape(const AttentionParams& p, const Launch& launch, Body body) {
  if (p.value.width > value_size(launch.head_size)) return cudaErrorInvalidValue;
  const auto with_variant = [&](auto variant) {
    using Configs = InVariant<Config, decltype(variant)::value, kWidestInOrder>;
    return with_head_size<Configs::template Of, 32, 64, 96, 128, 192, 256>(p, launch, body);
  };
  if (p.query.addresses || p.key.addresses || p.accumulates)
    return with_variant(std::integral_constant<Variant, Variant::kFull>{});
  if (p.masking.any_arrays() || p.masking.is_causal || p.scores.program)
    return with_variant(std::integral_constant<Variant, Variant::kInOrder>{});
  return with_variant(std::integral_constant<Variant, Variant::kBare>{});
}

// A persistent kernel, with a thread block for each multiprocessor.
template <typename Storage, typename Kernel, typename Params, typename... Maps>
cudaError_t start_persistent(Slot slot, Kernel kernel, const Schedule& schedule,
                             const Launch& launch, const Params& p, const Maps&... maps) {
  return start_attention(slot, kernel, lesser(schedule.num_items, launch.multiprocessors), kThreads,
                         sizeof(Storage), launch, p, maps..., schedule, launch.workspace);
}

}  // namespace jsa::cuda::hopper

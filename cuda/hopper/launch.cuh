// What the launchers of the Hopper tile kernels share.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/hopper/config.cuh"
#include "cuda/hopper/scheduler.cuh"

namespace jsa::cuda::hopper {

// Encodes the TMA descriptor that loads Tiles of `tensor`. What lies past its length or width
// arrives as zeros, which is how short sequences and small heads are padded.
//
// For tokens in evenly spaced runs, a box is one run, along a fifth axis that overlaps the tokens'
// axis. The fifth is as long as a run, so shifting a box along it zero-fills just the places with
// no token. The map must start inside the tensor, or even a box that is out of bounds can fault.
template <typename Tile>
cudaError_t describe_tensor(CUtensorMap& map, const Tensor& tensor) {
  static const auto encode = JSA_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  if (!encode) return cudaErrorInsufficientDriver;

  const cuuint64_t width = tensor.width, heads = tensor.heads, tokens = tensor.tokens;
  const cuuint64_t head_bytes = 2 * tensor.pitch, token_bytes = head_bytes * heads;
  const cuuint32_t run = tensor.run;
  const cuuint64_t sizes[] = {width, heads, tokens, cuuint64_t(tensor.batch.count), run};
  const cuuint64_t strides[] = {head_bytes, token_bytes, token_bytes * tokens,
                                token_bytes * tensor.run_stride.value()};
  const cuuint32_t box[] = {Tile::kRowBytes / 2, 1, run ? 1u : Tile::kRows, 1, run},
                   steps[] = {1, 1, 1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, run ? 5 : 4, tensor.data, sizes, strides, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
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

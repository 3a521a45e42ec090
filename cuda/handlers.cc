// The only CUDA file that sees XLA: decodes a call and picks the kernels for the device at hand.
#include "common/handlers.h"
#include "common/attention_call.h"
#include "common/packed_call.h"
#include "common/step_call.h"
#include "cuda/launch.h"

namespace jsa {
namespace {

using cuda::gathered::Pass;

struct Kernels {
  cudaError_t (*forward)(const AttentionParams&, const cuda::Launch&);
  cudaError_t (*backward)(const BackwardParams&, const cuda::Launch&);
  cudaError_t (*tangent)(const TangentParams&, const cuda::Launch&);
};

ffi::Error to_error(cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  std::string message = std::string("jax_sparse_attn: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Its kernels were built for " JSA_CUDA_ARCHS
               "; reinstall it with this GPU's architecture in JSA_CUDA_ARCHS";
  }
  return ffi::Error::Internal(message);
}

// Asked at every call, since each may run on another device.
ffi::Error describe_device(cuda::Launch& launch) {
  int device = 0;
  cudaError_t status = cudaGetDevice(&device);
  for (auto [value, attribute] : {std::pair{&launch.major, cudaDevAttrComputeCapabilityMajor},
                                  {&launch.multiprocessors, cudaDevAttrMultiProcessorCount},
                                  {&launch.l2_bytes, cudaDevAttrL2CacheSize}}) {
    if (status == cudaSuccess) status = cudaDeviceGetAttribute(value, attribute, device);
  }
  if (status != cudaSuccess) return to_error(status);
  if (launch.major < 8) {
    return ffi::Error(ffi::ErrorCode::kUnimplemented,
                      "jax_sparse_attn's kernels need compute capability 8.0 or newer; on this "
                      "GPU, pass backend=\"xla\"");
  }
  return ffi::Error::Success();
}

// Null if the build lacks them.
Kernels tile_kernels(const AttentionParams& p, int major, std::string_view choice,
                     bool score_gradients) {
  if (!cuda::tensor_core_head_size(p)) return {cuda::general::forward, cuda::general::backward};
  if (major != 9 || choice == "mma" || p.scores.any_biases() || score_gradients) {
    return {cuda::mma::forward, cuda::mma::backward, cuda::mma::tangent};
  }
#ifdef JSA_HAS_HOPPER_KERNELS
  return {cuda::hopper::forward, cuda::hopper::backward, cuda::hopper::tangent};
#else
  return {};
#endif
}

ffi::Error check_padding(int first_width, int second_width) {
  if (first_width % 8 == 0 && second_width % 8 == 0) return ffi::Error::Success();
  return ffi::Error::InvalidArgument("jax_sparse_attn: rows must be padded to 8 elements");
}

cuda::rows::Scratch scratch_of(const CallBuffers& call, int pieces) {
  return {call.workspace().untyped_data(), call.workspace().size_bytes(), greater(pieces, 0)};
}

template <typename Params>
cudaError_t run_on_tiles(const Params& p, cuda::Launch launch, const CallBuffers& call,
                         const AttentionAttributes& attributes) {
  constexpr bool kBackward = std::is_same_v<Params, BackwardParams>;
  char* const start = static_cast<char*>(call.workspace().untyped_data());
  char* const arrays = start + cuda::Workspace::kCounterBytes;
  const int64_t real_bytes = p.dtype == DType::kFloat64 ? 8 : 4;
  const int64_t bytes = kBackward ? cuda::workspace_row(p, p.batch, 0, 0) * real_bytes : 0;
  const size_t needed = arrays - start + bytes * (2 + cuda::tensor_core_head_size(p));
  if (call.workspace().size_bytes() < needed) return cudaErrorInvalidValue;
  launch.workspace = {reinterpret_cast<int*>(start), arrays, arrays + bytes,
                      reinterpret_cast<float*>(arrays + 2 * bytes)};
  const Kernels kernels =
      tile_kernels(p, launch.major, attributes.kernels, !attributes.results.empty());
  if (!kernels.forward) return cudaErrorNoKernelImageForDevice;
  if constexpr (kBackward) {
    return kernels.backward(p, launch);
  } else if constexpr (std::is_same_v<Params, TangentParams>) {
    return kernels.tangent && !p.scores.any_biases() ? kernels.tangent(p, launch)
                                                     : cudaErrorInvalidValue;
  } else {
    return kernels.forward(p, launch);
  }
}

cudaError_t gather(Pass pass, int rows, const RowParams& p, const cuda::Launch& launch,
                   std::string_view choice) {
  if (!cuda::tensor_core_head_size(p) || p.by_query.own_tokens != p.query.tokens)
    return cudaErrorInvalidValue;
#ifdef JSA_HAS_HOPPER_KERNELS
  if (rows > 32 && launch.major == 9 && choice != "mma")
    return cuda::hopper::gather(pass, p, launch);
#endif
  return cuda::gathered::on_mma(pass, rows, p, launch);
}

template <typename Params>
cudaError_t run_on_rows(const Params& p, cuda::Launch launch, const CallBuffers& call,
                        const AttentionAttributes& attributes) {
  const cuda::rows::Scratch by_query = scratch_of(call, attributes.query_pieces);
  const int rows = cuda::gathered::heads_together(p) << p.by_query.own_shift;
  if constexpr (std::is_same_v<Params, RowBackwardParams>) {
    const cudaError_t status = attributes.gathers
                                   ? gather(Pass::kByQuery, rows, p, launch, attributes.kernels)
                                   : cuda::rows::backward(Axis::kQuery, p, launch, by_query);
    if (status != cudaSuccess) return status;
    return attributes.gathers && !cuda::gathered::keys_run_on_rows(p)
               ? gather(Pass::kByKey, 1 << p.by_key.own_shift, p, launch, attributes.kernels)
               : cuda::rows::backward(Axis::kKey, p, launch,
                                      scratch_of(call, attributes.key_pieces));
  } else {
    return attributes.gathers ? gather(Pass::kForward, rows, p, launch, attributes.kernels)
                              : cuda::rows::forward(p, launch, by_query);
  }
}

template <typename Params, auto kRun>
ffi::Error attend(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  AttentionAttributes attributes) {
  Params p{};
  cuda::Launch launch{stream};
  AttentionCall call(operands, results, attributes);
  JSA_RETURN_IF_FAILED(call.decode(p));
  JSA_RETURN_IF_FAILED(check_padding(p.query.width, p.value.width));
  JSA_RETURN_IF_FAILED(describe_device(launch));
  if constexpr (std::is_base_of_v<Gradients, Params>) {
    for (const Table& sums : {p.d_bias, p.d_sparse_bias, p.d_slopes}) {
      const size_t bytes = sums.size() * greater(element_bytes(p.dtype), 4);
      if (sums) JSA_RETURN_IF_FAILED(to_error(cudaMemsetAsync(sums.data, 0, bytes, stream)));
    }
  }
  return to_error(kRun(p, launch, call, attributes));
}

template <StepKind kKind>
ffi::Error step(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                StepAttributes attributes) {
  StepParams p{};
  cuda::Launch launch{stream};
  StepCall call(operands, results, attributes.forms);
  JSA_RETURN_IF_FAILED(call.decode(p, kKind, attributes));
  JSA_RETURN_IF_FAILED(describe_device(launch));
  if (kKind == StepKind::kSoftmax) return to_error(cuda::rows::softmax(p, launch));
  if (kKind == StepKind::kSoftmaxTangent) return to_error(cuda::rows::softmax_tangent(p, launch));

  JSA_RETURN_IF_FAILED(check_padding(p.second.width, 0));
  constexpr bool kSddmm = kKind == StepKind::kSddmm;
  if (element_bytes(p.dtype) == 2 && p.lists.block_shift() > 0) {
    return to_error((kSddmm ? cuda::blocks::sddmm : cuda::blocks::spmm)(p, launch));
  }
  const auto on_rows = kSddmm ? cuda::rows::sddmm : cuda::rows::spmm;
  return to_error(on_rows(p, launch, scratch_of(call, attributes.pieces)));
}

ffi::Error transpose(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     TransposeAttributes attributes) {
  TransposeParams p{};
  StepCall call(operands, results, attributes.forms);
  JSA_RETURN_IF_FAILED(call.decode(p));
  const cuda::rows::Scratch scratch = scratch_of(call, 0);
  return to_error(cuda::rows::transpose(p, {stream}, scratch.data, scratch.bytes));
}

ffi::Error packed_product(cudaStream_t stream, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, PackedAttributes attributes) {
  PackedParams p{};
  cuda::Launch launch{stream};
  JSA_RETURN_IF_FAILED(PackedCall(operands, results, attributes.forms).decode(p));
  JSA_RETURN_IF_FAILED(check_padding(p.columns, 0));
  JSA_RETURN_IF_FAILED(describe_device(launch));
  return to_error(cuda::packed::product(p, launch));
}

template <auto kFunction, typename Attributes>
void* handler() {
  XLA_FFI_DEFINE_HANDLER(kHandler, kFunction,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::PlatformStream<cudaStream_t>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs<Attributes>(),
                         {ffi::Traits::kCmdBufferCompatible});
  return reinterpret_cast<void*>(kHandler);
}

}  // namespace

Handlers handlers() {
  return {handler<attend<AttentionParams, run_on_tiles<AttentionParams>>, AttentionAttributes>(),
          handler<attend<BackwardParams, run_on_tiles<BackwardParams>>, AttentionAttributes>(),
          handler<attend<RowParams, run_on_rows<RowParams>>, AttentionAttributes>(),
          handler<attend<RowBackwardParams, run_on_rows<RowBackwardParams>>, AttentionAttributes>(),
          handler<step<StepKind::kSddmm>, StepAttributes>(),
          handler<step<StepKind::kSpmm>, StepAttributes>(),
          handler<step<StepKind::kSoftmax>, StepAttributes>(),
          handler<step<StepKind::kSoftmaxTangent>, StepAttributes>(),
          handler<transpose, TransposeAttributes>(),
          handler<packed_product, PackedAttributes>(),
          handler<attend<TangentParams, run_on_tiles<TangentParams>>, AttentionAttributes>()};
}

}  // namespace jsa

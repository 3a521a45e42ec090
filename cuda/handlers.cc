// The only CUDA file that sees XLA: decodes a call and picks the kernels for the device at hand.
#include <mutex>
#include <set>

#include "common/attention_call.h"
#include "common/handlers.h"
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
  for (auto [value, attribute] :
       {std::pair{&launch.major, cudaDevAttrComputeCapabilityMajor},
        {&launch.multiprocessors, cudaDevAttrMultiProcessorCount},
        {&launch.l2_bytes, cudaDevAttrL2CacheSize},
        {&launch.most_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin}}) {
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

// A build made without Hopper's own kernels runs the mma.sync ones there.
Kernels tile_kernels(const AttentionParams& p, [[maybe_unused]] bool may_use_hopper) {
  if (!cuda::tensor_core_head_size(p)) return {cuda::general::forward, cuda::general::backward};
#ifdef JSA_HAS_HOPPER_KERNELS
  if (may_use_hopper) return {cuda::hopper::forward, cuda::hopper::backward, cuda::hopper::tangent};
#endif
  return {cuda::mma::forward, cuda::mma::backward, cuda::mma::tangent};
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
  const Kernels kernels = tile_kernels(p, launch.major == 9 && attributes.kernels != "mma" &&
                                              !p.scores.any_biases() && attributes.results.empty());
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

// The row kernels round a product otherwise than the tensor cores did, which shows in the weights
// of large logits. So for those rows, they replace the statistics in `totals` with their own.
cudaError_t renew_large_rows(const RowBackwardParams& backward, const cuda::Launch& launch) {
  RowParams p = backward;
  p.renews_above = cuda::kLargeLogitIn16Bits;
  p.row_max = p.log_sum = backward.totals;
  p.log_sum.data = static_cast<float*>(backward.totals.data) + 1;
  return cuda::rows::forward(p, launch, {});
}

template <typename Params>
cudaError_t run_on_rows(const Params& p, cuda::Launch launch, const CallBuffers& call,
                        const AttentionAttributes& attributes) {
  const cuda::rows::Scratch by_query = scratch_of(call, attributes.query_pieces);
  const int rows = cuda::gathered::heads_together(p) << p.by_query.own_shift;
  if constexpr (std::is_same_v<Params, RowBackwardParams>) {
    cudaError_t status = attributes.gathers
                             ? gather(Pass::kByQuery, rows, p, launch, attributes.kernels)
                             : cuda::rows::backward(Axis::kQuery, p, launch, by_query);
    if (status != cudaSuccess || p.only_measures) return status;
    if (attributes.gathers && !cuda::gathered::keys_run_on_rows(p))
      return gather(Pass::kByKey, 1 << p.by_key.own_shift, p, launch, attributes.kernels);
    if (attributes.gathers && (status = renew_large_rows(p, launch)) != cudaSuccess) return status;
    return cuda::rows::backward(Axis::kKey, p, launch, scratch_of(call, attributes.key_pieces));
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
    for (const Table& sums : {p.d_bias, p.d_sparse_bias, p.row_sums}) {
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

// CUDA would load a kernel at its first launch, which can wait for running kernels: beside a
// collective that waits for this very call, for ever. XLA prepares a program before it starts any.
template <typename... Params>
ffi::Error load_kernels(int32_t device, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  static std::mutex mutex;
  static std::set<int32_t> done;
  // Not held while loading, which may wait for another device's thread to get past here.
  if (std::lock_guard lock(mutex); done.count(device)) return ffi::Error::Success();
  JSA_RETURN_IF_FAILED(to_error(cudaSetDevice(device)));
  // Some are for other architectures. A kernel that is needed and missing fails at its launch.
  cudaFuncAttributes unused;
  for (const auto* kernels : {&cuda::kernels_of<Params>()...}) {
    for (const void* kernel : *kernels) cudaFuncGetAttributes(&unused, kernel);
  }
  cudaGetLastError();
  if constexpr ((std::is_same_v<Params, TransposeParams> || ...)) {
    JSA_RETURN_IF_FAILED(to_error(cuda::rows::load_sort()));
  }
  std::lock_guard lock(mutex);
  done.insert(device);
  return ffi::Error::Success();
}

// `Params` are those of all kernels that `kFunction` may launch.
template <auto kFunction, typename Attributes, typename... Params>
Handler handler(const char* name) {
  XLA_FFI_DEFINE_HANDLER(kExecute, kFunction,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::PlatformStream<cudaStream_t>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs<Attributes>(),
                         {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_DEFINE_HANDLER(
      kPrepare, load_kernels<Params...>,
      ffi::Ffi::BindPrepare().Ctx<ffi::DeviceOrdinal>().RemainingArgs().RemainingRets().Attrs(),
      {ffi::Traits::kCmdBufferCompatible});
  return {name, reinterpret_cast<void*>(kExecute), reinterpret_cast<void*>(kPrepare)};
}

template <typename Params>
Handler tile_handler(const char* name) {
  return handler<attend<Params, run_on_tiles<Params>>, AttentionAttributes, Params>(name);
}

template <typename Params, typename... More>
Handler row_handler(const char* name) {
  return handler<attend<Params, run_on_rows<Params>>, AttentionAttributes, Params, More...>(name);
}

template <StepKind kKind>
Handler step_handler(const char* name) {
  return handler<step<kKind>, StepAttributes, StepParams>(name);
}

}  // namespace

std::vector<Handler> handlers() {
  return {tile_handler<AttentionParams>("tile_forward"),
          tile_handler<BackwardParams>("tile_backward"),
          tile_handler<TangentParams>("tile_tangent"),
          row_handler<RowParams>("row_forward"),
          row_handler<RowBackwardParams, RowParams>("row_backward"),
          step_handler<StepKind::kSddmm>("sddmm"),
          step_handler<StepKind::kSpmm>("spmm"),
          step_handler<StepKind::kSoftmax>("softmax"),
          step_handler<StepKind::kSoftmaxTangent>("softmax_tangent"),
          handler<transpose, TransposeAttributes, TransposeParams>("transpose"),
          handler<packed_product, PackedAttributes, PackedParams>("packed_product")};
}

}  // namespace jsa

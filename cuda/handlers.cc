// The only CUDA file that sees XLA: decodes a call and picks the kernels for the device at hand.
#include "common/xla_call.h"
#include "cuda/launch.h"

namespace jsa {
namespace {

struct Kernels {
  cudaError_t (*forward)(const AttentionParams&, const cuda::Launch&);
  cudaError_t (*backward)(const BackwardParams&, const cuda::Launch&);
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
ffi::Error describe_device(const Problem& p, cuda::Launch& launch, int& major) {
  if (p.query.width % 8 || p.value.width % 8) {
    return ffi::Error::InvalidArgument("jax_sparse_attn: head sizes must be padded to 8");
  }
  int device = 0;
  cudaError_t status = cudaGetDevice(&device);
  for (auto [value, attribute] : {std::pair{&major, cudaDevAttrComputeCapabilityMajor},
                                  {&launch.multiprocessors, cudaDevAttrMultiProcessorCount},
                                  {&launch.l2_bytes, cudaDevAttrL2CacheSize}}) {
    if (status == cudaSuccess) status = cudaDeviceGetAttribute(value, attribute, device);
  }
  if (status != cudaSuccess) return to_error(status);
  if (major < 8) {
    return ffi::Error(ffi::ErrorCode::kUnimplemented,
                      "jax_sparse_attn's kernels need compute capability 8.0 or newer; on this "
                      "GPU, pass backend=\"xla\"");
  }
  return ffi::Error::Success();
}

// Null if the build lacks them.
Kernels tile_kernels(const AttentionParams& p, int major, std::string_view choice) {
  if (!cuda::tensor_core_head_size(p)) return {cuda::general::forward, cuda::general::backward};
  if (major != 9 || choice == "mma") return {cuda::mma::forward, cuda::mma::backward};
#ifdef JSA_HAS_HOPPER_KERNELS
  return {cuda::hopper::forward, cuda::hopper::backward};
#else
  return {};
#endif
}

template <typename Params>
ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  Attributes attributes) {
  constexpr bool kBackward = std::is_base_of_v<Gradients, Params>;
  Params p{};
  CallDecoder decoder(operands, results, attributes);
  if (ffi::Error error = decoder.decode(p); error.failure()) return error;
  cuda::Launch launch{stream};
  int major = 0;
  if (ffi::Error error = describe_device(p, launch, major); error.failure()) return error;

  const ffi::AnyBuffer workspace = decoder.workspace();
  char* const start = static_cast<char*>(workspace.untyped_data());
  char* const arrays = start + cuda::Workspace::kCounterBytes;
  const int64_t room =
      static_cast<int64_t>(workspace.size_bytes()) - cuda::Workspace::kCounterBytes;
  const int64_t real_bytes = p.dtype == DType::kFloat64 ? 8 : 4;
  const auto too_small = [] {
    return ffi::Error::InvalidArgument("jax_sparse_attn: the workspace is too small");
  };

  if constexpr (std::is_base_of_v<RowParams, Params>) {
    const int64_t pieces =
        int64_t{p.batch} * p.query.heads * (p.by_query.num_entries / cuda::rows::kPieceEntries);
    if (room < pieces * (p.key.width + p.value.width) * real_bytes) return too_small();
    if constexpr (kBackward) {
      return to_error(cuda::rows::backward(p, launch, arrays));
    } else {
      return to_error(cuda::rows::forward(p, launch, arrays));
    }
  } else {
    const int64_t bytes = kBackward ? cuda::workspace_row(p, p.batch, 0, 0) * real_bytes : 0;
    if (room < bytes * (2 + cuda::tensor_core_head_size(p))) return too_small();
    launch.workspace = {reinterpret_cast<int*>(start), arrays, arrays + bytes,
                        reinterpret_cast<float*>(arrays + 2 * bytes)};
    const Kernels kernels = tile_kernels(p, major, attributes.kernels);
    if (!kernels.forward) return to_error(cudaErrorNoKernelImageForDevice);
    if constexpr (kBackward) {
      return to_error(kernels.backward(p, launch));
    } else {
      return to_error(kernels.forward(p, launch));
    }
  }
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs<Attributes>();
}

XLA_FFI_DEFINE_HANDLER(kTileForward, handle<AttentionParams>, binding(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kTileBackward, handle<BackwardParams>, binding(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kRowForward, handle<RowParams>, binding(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kRowBackward, handle<RowBackwardParams>, binding(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

Handlers handlers() {
  return {reinterpret_cast<void*>(kTileForward), reinterpret_cast<void*>(kTileBackward),
          reinterpret_cast<void*>(kRowForward), reinterpret_cast<void*>(kRowBackward)};
}

}  // namespace jsa

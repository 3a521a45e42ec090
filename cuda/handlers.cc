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
ffi::Error prepare(const AttentionParams& p, const Attributes& attributes, cuda::Launch& launch,
                   Kernels& kernels) {
  if (p.query.width % 8 || p.value.width % 8) {
    return ffi::Error::InvalidArgument("jax_sparse_attn: head sizes must be padded to 8");
  }
  int device = 0, major = 0;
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

  kernels = {cuda::general::forward, cuda::general::backward};
  if (cuda::tensor_core_head_size(p)) {
    kernels = {cuda::mma::forward, cuda::mma::backward};
    if (major == 9 && attributes.kernels != "mma") {
#ifdef JSA_HAS_HOPPER_KERNELS
      kernels = {cuda::hopper::forward, cuda::hopper::backward};
#else
      return to_error(cudaErrorNoKernelImageForDevice);
#endif
    }
  }
  return ffi::Error::Success();
}

ffi::Error divide_workspace(const AttentionParams& p, int64_t rows, const ffi::AnyBuffer& buffer,
                            cuda::Workspace& workspace) {
  const int64_t array_bytes = rows * (p.dtype == DType::kFloat64 ? 8 : 4);
  const int64_t needed =
      cuda::Workspace::kCounterBytes + array_bytes * (2 + cuda::tensor_core_head_size(p));
  if (static_cast<int64_t>(buffer.size_bytes()) < needed) {
    return ffi::Error::InvalidArgument("jax_sparse_attn: the workspace is too small");
  }
  char* const start = static_cast<char*>(buffer.untyped_data());
  char* const arrays = start + cuda::Workspace::kCounterBytes;
  workspace = {reinterpret_cast<int*>(start), arrays, arrays + array_bytes,
               reinterpret_cast<float*>(arrays + 2 * array_bytes)};
  return ffi::Error::Success();
}

template <typename Params>
ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  Attributes attributes) {
  constexpr bool kBackward = std::is_same_v<Params, BackwardParams>;
  Params p{};
  CallDecoder decoder(operands, results, attributes);
  if (ffi::Error error = decoder.decode(p); error.failure()) return error;

  cuda::Launch launch{stream};
  Kernels kernels{};
  if (ffi::Error error = prepare(p, attributes, launch, kernels); error.failure()) return error;
  const int64_t rows = kBackward ? cuda::workspace_row(p, p.batch, 0, 0) : 0;
  ffi::Error error = divide_workspace(p, rows, decoder.workspace(), launch.workspace);
  if (error.failure()) return error;

  if constexpr (kBackward) {
    return to_error(kernels.backward(p, launch));
  } else {
    return to_error(kernels.forward(p, launch));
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

}  // namespace

Handlers handlers() {
  return {reinterpret_cast<void*>(kTileForward), reinterpret_cast<void*>(kTileBackward)};
}

}  // namespace jsa

// Rounds the sums of scatter.cuh into the gradients of keys and values.
#include "cuda/dispatch.cuh"

namespace jsa::cuda::gathered {
namespace {

constexpr int kThreads = 256;

// A thread for each 16 bytes of the results.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    round_kernel(const __grid_constant__ RowBackwardParams p, int64_t rows) {
  const KeySums layout(p);
  const int vectors = (p.d_key.width + p.d_value.width) / 8;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = index / vectors;
  if (row >= rows) return;
  const bool is_key = index % vectors * 8 < p.d_key.width;
  const Tensor& target = is_key ? p.d_key : p.d_value;
  const int column = index % vectors * 8 - (is_key ? 0 : p.d_key.width);
  const float* const sums = p.key_sums + row * layout.width() +
                            (is_key ? 0 : layout.value_start()) + column / 16 * 16 +
                            column / 8 % 2 * 2;
  Vector<uint32_t, 4> packed = {};
  JSA_UNROLL
  for (int i = 0; i < 4 && (is_key || !p.value_is_key); ++i) {
    const float2 pair = *reinterpret_cast<const float2*>(sums + 4 * i);
    packed.value[i] = pack_pair<T>(pair.x, pair.y);
  }
  T* const place = static_cast<T*>(target.data) + row * target.pitch + column;
  *reinterpret_cast<Vector<uint32_t, 4>*>(place) = packed;
}

}  // namespace

cudaError_t round_key_sums(const RowBackwardParams& p, const Launch& launch) {
  const int64_t rows = KeySums(p).rows(), vectors = (p.d_key.width + p.d_value.width) / 8;
  const auto& kernel = p.dtype == DType::kFloat16 ? kListed<round_kernel<__half>>
                                                  : kListed<round_kernel<__nv_bfloat16>>;
  return start_kernel(kernel, ceil_div<int64_t>(rows * vectors, kThreads), kThreads, 0, launch, p,
                      rows);
}

}  // namespace jsa::cuda::gathered

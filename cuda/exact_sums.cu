// Rounds the exact sums (common/sums.h) that a backward kernel has added to.
#include "common/sums.h"
#include "cuda/dispatch.cuh"

namespace jsa::cuda {
namespace {

constexpr int kThreads = 256;

template <typename Real>
__global__ void __launch_bounds__(kThreads) finish_kernel(const ExactSums sums) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < sums.bytes / int64_t{sizeof(ExactSum<Real>)})
    static_cast<ExactSum<Real>*>(sums.data)[index].finish();
}

}  // namespace

cudaError_t finish_exact_sums(const ExactSums& sums, DType dtype, const Launch& launch) {
  const auto start = [&](auto zero) {
    using Real = decltype(zero);
    const unsigned blocks = ceil_div<int64_t>(sums.bytes / sizeof(ExactSum<Real>), kThreads);
    return start_kernel(kListed<finish_kernel<Real>>, blocks, kThreads, 0, launch, sums);
  };
  return dtype == DType::kFloat64 ? start(double{}) : start(float{});
}

}  // namespace jsa::cuda

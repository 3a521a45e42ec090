#include "cuda/gathered/launch.cuh"
#include "cuda/hopper/latent_backward.cuh"

namespace jsa::cuda::gathered::latent {
namespace {

template <typename T, bool kMasked>
cudaError_t launch_pass(Pass pass, const RowParams& p, const Launch& launch) {
  const Schedule<Axis::kQuery> schedule(p, kRows);
  if (pass == Pass::kForward) {
    return start_on(schedule, kListed<forward_pass::forward_kernel<T, kMasked>>, 1,
                    forward_pass::kThreads, sizeof(forward_pass::Storage), launch, p);
  }
  return start_on(schedule, kListed<backward_pass::backward_kernel<T, kMasked>>, 1,
                  backward_pass::kThreads, sizeof(backward_pass::Storage), launch,
                  static_cast<const RowBackwardParams&>(p));
}

}  // namespace

cudaError_t run(Pass pass, const RowParams& p, const Launch& launch) {
  if (!p.value_is_key || p.key.width > kHeadSize || p.value.width > kValueSize)
    return cudaErrorInvalidValue;
  const auto with_type = [&](auto element) {
    using T = decltype(element);
    return p.masking.any_arrays() ? launch_pass<T, true>(pass, p, launch)
                                  : launch_pass<T, false>(pass, p, launch);
  };
  return p.dtype == DType::kFloat16 ? with_type(__half{}) : with_type(__nv_bfloat16{});
}

}  // namespace jsa::cuda::gathered::latent

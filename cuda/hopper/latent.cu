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

// Calls `body(T{})`, if the call has latent heads.
template <typename Body>
cudaError_t with_type(const Problem& p, Body body) {
  if (!p.value_is_key) return cudaErrorInvalidValue;
  if (p.key.width > kHeadSize || p.value.width > kValueSize) return cudaErrorInvalidValue;
  return p.dtype == DType::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

}  // namespace

cudaError_t run(Pass pass, const RowParams& p, const Launch& launch) {
  return with_type(p, [&](auto element) {
    using T = decltype(element);
    return p.masking.any_arrays() ? launch_pass<T, true>(pass, p, launch)
                                  : launch_pass<T, false>(pass, p, launch);
  });
}

cudaError_t attend_to_pages(const PagedParams& p, const Launch& launch) {
  return with_type(p, [&](auto element) {
    using namespace forward_pass;
    using T = decltype(element);
    return start_on_split_keys(
        kListed<forward_pass::forward_kernel<T, false, SplitSchedule, PageLoader<Shape<T>>>>,
        {kRows, kThreads, sizeof(Storage), 1}, p, launch);
  });
}

}  // namespace jsa::cuda::gathered::latent

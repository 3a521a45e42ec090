#include "cuda/general/paged.cuh"

#include "cuda/gathered/paged_launch.cuh"
#include "cuda/general/launch.cuh"

namespace jsa::cuda::general {

cudaError_t attend_to_pages(const PagedParams& p, const Launch& launch) {
  return with_precision(p, [&](auto element, auto is_tf32) {
    using P = Products<decltype(element), is_tf32>;
    const gathered::BlockShape shape{kOwnRows, kThreads, 0, /*per_processor=*/2,
                                     ceil_div(p.out.width, P::kResultColumns)};
    return start_on_split_keys(kListed<paged_kernel<P>>, shape, p, launch);
  });
}

}  // namespace jsa::cuda::general

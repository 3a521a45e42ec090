#include "cuda/general/launch.cuh"

namespace jsa::cuda::general {

template <typename Params>
cudaError_t run(const Params& p, const Launch& launch) {
  return with_precision(p, [&](auto element, auto is_tf32) {
    return launch_pass<Portable<decltype(element), is_tf32>>(p, launch);
  });
}

template cudaError_t run(const AttentionParams&, const Launch&);
template cudaError_t run(const BackwardParams&, const Launch&);
template cudaError_t run(const TangentParams&, const Launch&);
template cudaError_t run(const SecondOrderParams&, const Launch&);

}  // namespace jsa::cuda::general

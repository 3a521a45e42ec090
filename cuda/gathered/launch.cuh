// What the launchers of the gathering kernels share.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/gathered/passes.cuh"

namespace jsa::cuda::gathered {

template <typename Mma, Pass kPass, bool kMasked>
cudaError_t launch_variant(const RowParams& forward, const Launch& launch) {
  constexpr Axis kOwn = kPass == Pass::kByKey ? Axis::kKey : Axis::kQuery;
  const auto start = [&](auto kernel, const auto& p, int bytes, int halves, auto... more) {
    const Schedule<kOwn> schedule(p, Mma::kRows);
    if (schedule.blocks(p) > INT32_MAX) return cudaErrorInvalidConfiguration;
    return start_attention(slot_of(kOwn), kernel, dim3(schedule.blocks(p), halves), Mma::kThreads,
                           bytes, launch, p, schedule, more...);
  };
  if constexpr (kPass == Pass::kForward) {
    return start(kListed<forward_kernel<Mma, kMasked>>, forward, ForwardStorage<Mma>::bytes(), 1);
  } else {
    if (kPass == Pass::kByQuery)
      JSA_RETURN_IF_ERROR(cudaMemsetAsync(launch.workspace.counter, 0, sizeof(int), launch.stream));
    return start(kListed<backward_kernel<Mma, kOwn, kMasked>>,
                 static_cast<const RowBackwardParams&>(forward), sizeof(BackwardStorage<Mma>),
                 Mma::kHeadSize / kGradientColumns<Mma, kOwn>, launch.workspace.counter);
  }
}

// Even unused, the code for masking costs these short loops a twentieth of their time.
template <typename Mma, Pass kPass>
cudaError_t launch_pass(const RowParams& p, const Launch& launch) {
  return p.masking.any_arrays() ? launch_variant<Mma, kPass, true>(p, launch)
                                : launch_variant<Mma, kPass, false>(p, launch);
}

// Launches `Mma<T, head size>`. For the backward passes, `p` is a RowBackwardParams.
template <template <typename, int> class Mma>
cudaError_t launch_with(Pass pass, const RowParams& p, const Launch& launch) {
  const auto with_mma = [&](auto mma) {
    using Chosen = decltype(mma);
    return pass == Pass::kForward   ? launch_pass<Chosen, Pass::kForward>(p, launch)
           : pass == Pass::kByQuery ? launch_pass<Chosen, Pass::kByQuery>(p, launch)
                                    : launch_pass<Chosen, Pass::kByKey>(p, launch);
  };
  const auto with_head_size = [&](auto element) {
    using T = decltype(element);
    const int size = launch.head_size;
    return size == 64    ? with_mma(Mma<T, 64>{})
           : size == 128 ? with_mma(Mma<T, 128>{})
           : size == 256 ? with_mma(Mma<T, 256>{})
                         : cudaErrorInvalidValue;
  };
  return p.dtype == DType::kFloat16 ? with_head_size(__half{}) : with_head_size(__nv_bfloat16{});
}

}  // namespace jsa::cuda::gathered

// What the launchers of the gathering kernels share.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/gathered/passes.cuh"

namespace jsa::cuda::gathered {

template <Axis kOwn, typename Kernel, typename Params, typename... More>
cudaError_t start_on(const Schedule<kOwn>& schedule, Kernel kernel, int halves, int threads,
                     int bytes, const Launch& launch, const Params& p, More... more) {
  if (schedule.blocks(p) > INT32_MAX) return cudaErrorInvalidConfiguration;
  if (schedule.blocks(p) == 0) return cudaSuccess;
  return start_attention(slot_of(kOwn), kernel, dim3(schedule.blocks(p), halves), threads, bytes,
                         launch, p, schedule, more...);
}

template <typename Mma, Pass kPass, bool kMasked>
cudaError_t launch_variant(const RowParams& forward, const Launch& launch) {
  constexpr Axis kOwn = axis_of(kPass);
  if constexpr (kPass == Pass::kForward) {
    return start_on(Schedule<kOwn>(forward, Mma::kRows), kListed<forward_kernel<Mma, kMasked>>, 1,
                    Mma::kThreads, ForwardStorage<Mma>::bytes(), launch, forward);
  } else {
    const auto& p = static_cast<const RowBackwardParams&>(forward);
    const Schedule<kOwn> whole(p, Mma::kRows);
    const auto start = [&](const Schedule<kOwn>& schedule) {
      return start_on(schedule, kListed<backward_kernel<Mma, kPass, kMasked>>,
                      Mma::kHeadSize / kGradientColumns<Mma, kOwn>, Mma::kThreads,
                      sizeof(BackwardStorage<Mma>), launch, p, launch.workspace.counter);
    };
    if (kPass == Pass::kByQuery)
      JSA_RETURN_IF_ERROR(cudaMemsetAsync(launch.workspace.counter, 0, sizeof(int), launch.stream));
    if (kPass != Pass::kByKey) return start(whole);

    constexpr int kWidth = 2 * Mma::kRows * Mma::kHeadSize;
    const Schedule<kOwn> of_pieces = whole.with_pieces(p, launch.key_pieces, kWidth, true);
    if (of_pieces.blocks(p) * kWidth * int{sizeof(float)} > launch.key_pieces.bytes)
      return cudaErrorInvalidValue;
    JSA_RETURN_IF_ERROR(start(of_pieces));
    return start(whole.with_pieces(p, launch.key_pieces, kWidth, false));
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
           : pass == Pass::kByKey   ? launch_pass<Chosen, Pass::kByKey>(p, launch)
                                    : launch_pass<Chosen, Pass::kScatter>(p, launch);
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

#include "cuda/hopper/general.cuh"

#include "cuda/general/launch.cuh"

namespace jsa::cuda::hopper {
namespace {

template <typename T, int kHeadSize, bool kTf32>
struct OnWgmma {
  template <typename Operands>
  using For = Engine<T, kHeadSize, kTf32, Operands>;
};

}  // namespace

// 16-bit inputs have kernels of their own for all but second order.
template <typename Params>
cudaError_t run_general(const Params& p, const Launch& launch) {
  constexpr bool kIsSecond = std::is_same_v<Params, SecondOrderParams>;
  if (greater(p.key.width, p.value.width) > launch.head_size) return cudaErrorInvalidValue;
  return general::with_precision(p, [&](auto element, auto is_tf32) {
    using T = decltype(element);
    constexpr bool kTf32 = decltype(is_tf32)::value;
    if constexpr (sizeof(T) == 4 || (sizeof(T) == 2 && kIsSecond)) {
      constexpr int kLeast = 128 / sizeof(T);
      if (launch.head_size == kLeast)
        return general::launch_pass<OnWgmma<T, kLeast, kTf32>>(p, launch);
      if (launch.head_size == 2 * kLeast)
        return general::launch_pass<OnWgmma<T, 2 * kLeast, kTf32>>(p, launch);
      if constexpr (kTf32 || !kIsSecond) {
        if (launch.head_size == 4 * kLeast)
          return general::launch_pass<OnWgmma<T, 4 * kLeast, kTf32>>(p, launch);
      }
    }
    return cudaErrorInvalidValue;
  });
}

template cudaError_t run_general(const AttentionParams&, const Launch&);
template cudaError_t run_general(const BackwardParams&, const Launch&);
template cudaError_t run_general(const TangentParams&, const Launch&);
template cudaError_t run_general(const SecondOrderParams&, const Launch&);

}  // namespace jsa::cuda::hopper

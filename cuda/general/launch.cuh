// The launchers of the general kernels. `Family` names an engine for each kernel's Operands.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/general/backward.cuh"
#include "cuda/general/forward.cuh"
#include "cuda/general/second_order.cuh"
#include "cuda/general/tangent.cuh"

namespace jsa::cuda::general {

template <typename T, bool kTf32>
struct Portable {
  template <typename Operands>
  using For = Engine<T, kTf32, Operands>;
};

// Calls `body(T{}, whether to multiply in TF32)`. TF32 holds 16-bit inputs exactly.
template <typename Body>
cudaError_t with_precision(const Problem& p, Body body) {
  if (p.dtype == DType::kFloat32 && !p.allow_tf32) return body(float{}, std::false_type{});
  return with_dtype(p.dtype, [&](auto element) {
    return body(element, std::bool_constant<sizeof(element) < 8>{});
  });
}

// Calls `start(schedule, blocks)` for the results of `heads` heads and `columns` columns.
template <typename E, Axis kOwn, typename Start>
cudaError_t on_grid(const AttentionParams& p, const Launch& launch, int heads, int columns,
                    Start start) {
  const auto schedule = Schedule::make<kOwn>(p, launch.l2_bytes, heads, E::kOwnRows);
  return start(schedule, dim3(schedule.num_items, ceil_div(columns, E::kResultColumns)));
}

template <typename Family>
cudaError_t launch_with(const AttentionParams& p, const Launch& launch) {
  using E = typename Family::template For<Forward>;
  return on_grid<E, Axis::kQuery>(
      p, launch, p.query.heads, p.out.width, [&](auto schedule, dim3 all) {
        const auto start = [&](int first, int count) {
          return start_attention(Slot::kByQuery, kListed<forward_kernel<E>>, dim3(all.x, count),
                                 E::kThreads, E::kSharedBytes, launch, p, schedule, first);
        };
        if (!p.out.accumulates || all.y == 1) return start(0, all.y);
        // All blocks of columns read the earlier statistics. Block 0 overwrites them, so it goes
        // last.
        JSA_RETURN_IF_ERROR(start(1, all.y - 1));
        return start(0, 1);
      });
}

template <typename Family>
cudaError_t launch_with(const TangentParams& p, const Launch& launch) {
  using E = typename Family::template For<Tangent>;
  return on_grid<E, Axis::kQuery>(p, launch, p.query.heads, p.out.width,
                                  [&](auto schedule, dim3 all) {
                                    return start_from_nvrtc(Slot::kByQuery, all, E::kThreads,
                                                            E::kSharedBytes, launch, p, schedule);
                                  });
}

template <typename Family, Axis kOwn>
cudaError_t launch_side(const BackwardParams& p, const Launch& launch, int heads, int columns) {
  using E = typename Family::template For<Backward<kOwn>>;
  return on_grid<E, kOwn>(p, launch, heads, columns, [&](auto schedule, dim3 all) {
    return start_attention(slot_of(kOwn), kListed<backward_kernel<E, kOwn>>, all, E::kThreads,
                           E::kSharedBytes, launch, p, schedule, launch.workspace);
  });
}

template <typename Family, Axis kOwn>
cudaError_t launch_side(const SecondOrderParams& p, const Launch& launch, int heads, int columns) {
  using E = typename Family::template For<SecondOrderPass<kOwn>>;
  return on_grid<E, kOwn>(p, launch, heads, columns, [&](auto schedule, dim3 all) {
    return start_from_nvrtc(slot_of(kOwn), all, E::kThreads, E::kSharedBytes, launch, p, schedule);
  });
}

// For BackwardParams or SecondOrderParams.
template <typename Family, typename Params>
cudaError_t launch_sides(const Params& p, const Launch& launch) {
  if (std::is_same_v<Params, BackwardParams>)
    JSA_RETURN_IF_ERROR(prepare_backward(p, launch, /*sum_columns=*/0));
  if (p.only_measures) return launch_side<Family, Axis::kQuery>(p, launch, p.query.heads, 1);
  JSA_RETURN_IF_ERROR((launch_side<Family, Axis::kQuery>(p, launch, p.query.heads, p.query.width)));
  return launch_side<Family, Axis::kKey>(p, launch, p.d_key.heads,
                                         greater(p.key.width, p.value.width));
}

template <typename Family, typename Params>
cudaError_t launch_pass(const Params& p, const Launch& launch) {
  if constexpr (std::is_base_of_v<Gradients, Params>) {
    return launch_sides<Family>(p, launch);
  } else {
    return launch_with<Family>(p, launch);
  }
}

}  // namespace jsa::cuda::general

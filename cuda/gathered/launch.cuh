// What the launchers of the gathering kernels share.
#pragma once

#include "cuda/gathered/paged_launch.cuh"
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
    const Schedule<kOwn> of_chunks = whole.with_chunks(p, launch.scratch, kWidth, true);
    if (of_chunks.blocks(p) * kWidth * int{sizeof(float)} > launch.scratch.bytes)
      return cudaErrorInvalidValue;
    JSA_RETURN_IF_ERROR(start(of_chunks));
    return start(whole.with_chunks(p, launch.scratch, kWidth, false));
  }
}

// The entries' partial results, in the scratch memory.
struct EntryResults : AttentionState {
  static int row_bytes(int width) { return 2 * width + 8; }

  static EntryResults in(const Scratch& scratch, int sets, int entries, int heads, int width) {
    const auto after = [&](int64_t bytes, int columns) {
      return Tensor{static_cast<char*>(scratch.data) + bytes * sets * entries * heads,
                    {},
                    entries,
                    heads,
                    columns};
    };
    return {{after(0, width), after(2 * width, 1), after(2 * width + 4, 1)}};
  }
};

cudaError_t prepare_entries(const RowBackwardParams& p, const Launch& launch);
cudaError_t merge_entries(const RowParams& p, const EntrySchedule& schedule,
                          const EntryResults& partials, const Tensor& result, bool is_softmax,
                          const Launch& launch);

// Takes as many sets of heads at a time as the scratch memory has room for.
template <typename Mma, typename Params>
cudaError_t launch_on_entries(const Params& p, const Launch& launch) {
  constexpr bool kIsForward = std::is_same_v<Params, RowParams>;
  const int together = heads_together(p), sets = p.batch * (p.query.heads / together);
  const int width = kIsForward ? p.out.width : p.query.width;
  const int64_t rows = int64_t{p.by_query.num_entries} * together,
                blocks = ceil_div<int64_t>(rows, Mma::kRows);
  const int at_once =
      lesser<int64_t>(launch.scratch.bytes / (rows * EntryResults::row_bytes(width)), 65535);
  if (at_once == 0 || rows > INT32_MAX - Mma::kRows || blocks * at_once > INT32_MAX)
    return cudaErrorInvalidValue;
  const auto partials =
      EntryResults::in(launch.scratch, at_once, p.by_query.num_entries, together, width);

  Params of_entries = p;
  if constexpr (!kIsForward) JSA_RETURN_IF_ERROR(prepare_entries(p, launch));
  for (int first = 0; first < sets; first += at_once) {
    const EntrySchedule schedule{first, lesser(at_once, sets - first), Divisor(together),
                                 Divisor(p.query.heads / together), Divisor(blocks)};
    const auto start = [&](auto kernel, int bytes, auto... more) {
      return start_attention(Slot::kByQuery, kernel, schedule.blocks(p), Mma::kThreads, bytes,
                             launch, of_entries, schedule, more...);
    };
    if constexpr (kIsForward) {
      static_cast<AttentionState&>(of_entries) = partials;
      JSA_RETURN_IF_ERROR(
          start(kListed<forward_kernel<Mma, false, EntrySchedule>>, ForwardStorage<Mma>::bytes()));
      JSA_RETURN_IF_ERROR(merge_entries(p, schedule, partials, p.out, /*is_softmax=*/true, launch));
    } else {
      of_entries.d_query = partials.out;
      JSA_RETURN_IF_ERROR(start(kListed<backward_kernel<Mma, Pass::kByQuery, false, EntrySchedule>>,
                                sizeof(BackwardStorage<Mma>), launch.workspace.counter));
      if (!p.only_measures)
        JSA_RETURN_IF_ERROR(
            merge_entries(p, schedule, partials, p.d_query, /*is_softmax=*/false, launch));
    }
  }
  return cudaSuccess;
}

// There is a variant without masking: even unused, that code costs these short loops about 5%.
template <typename Mma, Pass kPass>
cudaError_t launch_pass(const RowParams& p, const Launch& launch) {
  // A route gathers queries with 16 rows only at head size 256, where 32 do not fit.
  if constexpr (Mma::kRows > 16 || Mma::kHeadSize == 256) {
    if (p.gathers_queries && kPass == Pass::kForward) return launch_on_entries<Mma>(p, launch);
    if (p.gathers_queries && kPass == Pass::kByQuery)
      return launch_on_entries<Mma>(static_cast<const RowBackwardParams&>(p), launch);
  }
  return p.masking.any_arrays() ? launch_variant<Mma, kPass, true>(p, launch)
                                : launch_variant<Mma, kPass, false>(p, launch);
}

template <typename Mma>
cudaError_t launch_on_pages(const PagedParams& p, const Launch& launch) {
  constexpr int kBytes = ForwardStorage<Mma>::bytes();
  // A block takes 1 KiB more than it asks for, and a thread at least 128 of the 65,536 registers.
  const int per_processor =
      lesser((launch.most_shared_bytes + 1024) / (kBytes + 1024), 512 / Mma::kThreads);
  return start_on_split_keys(kListed<forward_kernel<Mma, false, SplitSchedule, PageLoader<Mma>>>,
                             {Mma::kRows, Mma::kThreads, kBytes, per_processor}, p, launch);
}

// Calls `body(Mma<T, head size>{})`.
template <template <typename, int> class Mma, typename Body>
cudaError_t with_mma(const Problem& p, const Launch& launch, Body body) {
  const auto with_head_size = [&](auto element) {
    using T = decltype(element);
    const int size = launch.head_size;
    return size == 64    ? body(Mma<T, 64>{})
           : size == 128 ? body(Mma<T, 128>{})
           : size == 256 ? body(Mma<T, 256>{})
                         : cudaErrorInvalidValue;
  };
  return p.dtype == DType::kFloat16 ? with_head_size(__half{}) : with_head_size(__nv_bfloat16{});
}

// Launches `Mma<T, head size>`. For the backward passes, `p` is a RowBackwardParams.
template <template <typename, int> class Mma>
cudaError_t launch_with(Pass pass, const RowParams& p, const Launch& launch) {
  return with_mma<Mma>(p, launch, [&](auto mma) {
    using Chosen = decltype(mma);
    return pass == Pass::kForward   ? launch_pass<Chosen, Pass::kForward>(p, launch)
           : pass == Pass::kByQuery ? launch_pass<Chosen, Pass::kByQuery>(p, launch)
           : pass == Pass::kByKey   ? launch_pass<Chosen, Pass::kByKey>(p, launch)
                                    : launch_pass<Chosen, Pass::kScatter>(p, launch);
  });
}

}  // namespace jsa::cuda::gathered

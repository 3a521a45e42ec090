// What the launchers of the kernels over split keys share.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/gathered/split_keys.cuh"

namespace jsa::cuda::gathered {

// A thread block of the kernel has `own_rows` rows, and a multiprocessor runs `per_processor`.
struct BlockShape {
  int own_rows, threads, shared_bytes, per_processor, column_blocks = 1;
};

template <typename Kernel>
cudaError_t start_on_split_keys(Kernel kernel, BlockShape shape, const PagedParams& p,
                                const Launch& launch) {
  SplitSchedule schedule;
  const int per_processor = ceil_div(shape.per_processor, shape.column_blocks);
  JSA_RETURN_IF_ERROR(split_keys(p, launch, shape.own_rows, per_processor, schedule));
  const dim3 blocks(schedule.most_tasks * schedule.slices.value(), shape.column_blocks);
  JSA_RETURN_IF_ERROR(start_attention(Slot::kByQuery, kernel, blocks, shape.threads,
                                      shape.shared_bytes, launch, p, schedule));
  return merge_splits(p, launch, schedule);
}

}  // namespace jsa::cuda::gathered

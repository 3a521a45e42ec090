// Moves scattered rows between tensors and a thread block. Eight lanes copy a row.
#pragma once

#include "cuda/gathered/walk.cuh"

namespace jsa::cuda::gathered {

// One example of a 16-bit tensor.
class Source {
 public:
  JSA_DEVICE Source(const Tensor& tensor, int batch)
      : tensor_(tensor),
        start_(tensor.row<uint16_t>(batch, 0, 0) + threadIdx.x % 8 * 8),
        columns_left_(tensor.width - threadIdx.x % 8 * 8) {}

  // Starts to copy this lane's part of a row. A negative token, or what lies past the tensor's
  // width, arrives as zeros.
  template <typename Tile>
  JSA_DEVICE void start_copy(Tile& tile, int row, int token, int head) const {
    const uint32_t stride = 2 * tensor_.heads * tensor_.width;
    const char* const source = reinterpret_cast<const char*>(start_ + head * tensor_.width) +
                               uint64_t{stride} * static_cast<uint32_t>(greater(token, 0));
    JSA_UNROLL
    for (int column = 0; column < Tile::kColumns; column += 64) {
      asm volatile(
          "{\n.reg .pred absent;\nsetp.ne.b32 absent, %2, 0;\n"
          "cp.async.cg.shared.global [%0], [%1], 16, absent;\n}" ::"r"(
              tile.address(row, column / 8 + threadIdx.x % 8)),
          "l"(source + 2 * column), "r"(int{token < 0 || column >= columns_left_})
          : "memory");
    }
  }

 private:
  const Tensor& tensor_;
  const uint16_t* const start_;
  const int columns_left_;
};

template <int kThreads, typename Tile>
JSA_DEVICE void start_copy_of_owned(Tile& tile, const Tensor& tensor, const Owned& owned) {
  const Source source(tensor, owned.batch);
  JSA_UNROLL
  for (int down = 0; down < Tile::kRows; down += kThreads / 8) {
    const int row = down + threadIdx.x / 8, token = owned.token(row);
    source.start_copy(tile, row, token, token < 0 ? 0 : owned.head(row));
  }
}

template <int kThreads, int kRows, typename Tile>
JSA_DEVICE void start_copy_of_step(Tile& tile, const Source& source, const Step<kRows>& step,
                                   int head) {
  JSA_UNROLL
  for (int down = 0; down < kRows; down += kThreads / 8) {
    const int row = down + threadIdx.x % kThreads / 8;
    source.start_copy(tile, row, __shfl_sync(kAllLanes, step.tokens[down / 32], row % 32), head);
  }
}

JSA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

JSA_DEVICE void start_copy_of_float(float& target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&target)),
               "l"(source)
               : "memory");
}

template <typename T, int kSize>
JSA_DEVICE void store_owned(const float (&fragment)[kSize], const float (&factor)[2], char* staging,
                            const Tensor& target, const Owned& owned, int first_row,
                            int first_column = 0) {
  T* const start = target.result_row<T>(owned.batch, 0, 0) + first_column;
  stage_fragment<T>(fragment, factor, staging, [&](int top, int down, int column, uint4 data) {
    const int row = first_row + top + down, token = owned.token(row);
    if (token < 0 || first_column + column >= target.width) return;
    T* const place = start + token * target.token_stride() + owned.head(row) * target.width;
    *reinterpret_cast<uint4*>(place + column) = data;
  });
}

}  // namespace jsa::cuda::gathered

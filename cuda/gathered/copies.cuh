// Moves scattered rows between tensors and a thread block. Eight lanes copy a row.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/gathered/walk.cuh"

namespace jsa::cuda::gathered {

// One example of a 16-bit tensor.
class Source {
 public:
  JSA_DEVICE Source(const Tensor& tensor, int batch)
      : tensor_(tensor), start_(tensor.row<uint16_t>(batch, 0, 0) + threadIdx.x % 8 * 8) {}

  // Starts a cp.async of this lane's 16-byte vectors of a row, `down` rows below the lane's first.
  // A negative token, or columns past the tensor's width, arrive as zeros.
  template <int kThreads, typename Tile>
  JSA_DEVICE void start_copy(Tile& tile, int down, int token, int head) const {
    const int vector = threadIdx.x % 8;
    const uint16_t* const source = at_token(start_ + head * tensor_.pitch, tensor_, token);
    const uint32_t target = tile.address(threadIdx.x % kThreads / 8 + down % 8, vector);
    JSA_UNROLL
    for (int column = 0; column < Tile::kColumns; column += 64) {
      start_copy_or_clear(target + Tile::offset(down / 8 * 8, column), source + column, token,
                          column + 8 * vector < tensor_.width);
    }
  }

  // `tokens` is as in StepCopy.
  template <int kThreads, typename Tile, int kCount>
  JSA_DEVICE void start_copies(Tile& tile, const int (&tokens)[kCount], int head) const {
    JSA_UNROLL
    for (int i = 0; i < kCount; ++i) start_copy<kThreads>(tile, kThreads / 8 * i, tokens[i], head);
  }

  // Only a PageSource has work to do in these.
  JSA_DEVICE static constexpr bool has_8_bits() { return false; }
  template <int kThreads, typename Tile>
  JSA_DEVICE void finish(Tile&) const {}

 private:
  const Tensor& tensor_;
  const uint16_t* const start_;
};

template <int kThreads, typename Tile, typename Rows>
JSA_DEVICE void start_copy_of_owned(Tile& tile, const Tensor& tensor, const Rows& owned) {
  const Source source(tensor, owned.batch);
  JSA_UNROLL
  for (int down = 0; down < Tile::kRows; down += kThreads / 8) {
    const int row = down + threadIdx.x % kThreads / 8;
    source.start_copy<kThreads>(tile, down, owned.address(row), owned.head(row));
  }
}

// The rows of a step that this thread helps to copy.
template <int kThreads, int kRows>
class StepCopy {
 public:
  // `tokens` is as in Step.
  JSA_DEVICE explicit StepCopy(const int (&tokens)[kRows / 32]) {
    JSA_UNROLL
    for (int i = 0; i < kRows / kApart; ++i) {
      const int row = kApart * i % 32 + threadIdx.x % kThreads / 8;
      tokens_[i] = __shfl_sync(kAllLanes, tokens[kApart * i / 32], row);
    }
  }

  template <typename Tile, typename AnySource>
  JSA_DEVICE void start(Tile& tile, const AnySource& source, int head) const {
    source.template start_copies<kThreads>(tile, tokens_, head);
  }

 private:
  static constexpr int kApart = kThreads / 8;

  int tokens_[kRows / kApart];
};

// Stores a fragment, times `factor`, to its owned rows. Rows that `key_mask` excludes get zeros.
template <typename T, int kSize, typename Rows>
JSA_DEVICE void store_owned(const float (&fragment)[kSize], const float (&factor)[2], char* staging,
                            const Tensor& target, const Rows& owned, int first_row,
                            int first_column = 0, const uint32_t* key_mask = nullptr) {
  T* const start = target.result_row<T>(owned.batch, 0, 0) + first_column;
  stage_fragment<T>(fragment, factor, staging, [&](int column, const auto& rows) {
    JSA_UNROLL
    for (int i = 0; i < Staged<kSize>::kRows; ++i) {
      const int row = first_row + Staged<kSize>::row(i), token = owned.token(row);
      T* const place = at_token(start + (owned.head(row) * target.pitch + column), target, token);
      if (token >= 0 && first_column + column < target.width)
        *reinterpret_cast<uint4*>(place) = is_excluded(key_mask, token) ? uint4{} : rows[i];
    }
  });
}

template <typename Storage>
JSA_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<Storage*>(shared_bytes);
}

// The epilogue stages results in the tiles' shared memory, which the loop no longer needs.
template <typename Storage>
JSA_DEVICE char* staging(Storage& shared) {
  return reinterpret_cast<char*>(&shared) + warp() * kStoreStagingBytes;
}

// Waits until all but the latest kPending cp.async groups of every thread are ready to multiply.
// `finish()` may first rework the thread's own copies.
template <typename Mma, int kPending, typename Finish>
JSA_DEVICE void wait_for_copies(Finish finish) {
  wait_for_copy_groups<kPending>();
  finish();
  Mma::publish_copies();
  __syncthreads();
}

template <typename Mma, int kPending>
JSA_DEVICE void wait_for_copies() {
  wait_for_copies<Mma, kPending>([] {});
}

}  // namespace jsa::cuda::gathered

// Writes fragments out in 16 bits, each row to its own address.
#pragma once

#include "cuda/device/fragment.cuh"

namespace jsa::cuda {

constexpr int kStoreStagingBytes = 16 * 128;

// A row of a 16-bit tensor. A negative token gives an address that must not be used.
template <typename T>
JSA_DEVICE T* at_token(T* start, const Tensor& tensor, int token) {
  uint32_t stride = 2 * tensor.heads * tensor.width;
  asm("" : "+r"(stride));  // or the compiler makes three instructions of the one below
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(start) +
                              uint64_t{stride} * static_cast<uint32_t>(token));
}

JSA_DEVICE void prefetch(const void* data) {
#ifdef JSA_L2
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
#else
  asm volatile("prefetch.global.L1 [%0];" ::"l"(data));
#endif
}

// How a warp shares out a staged fragment: a lane has 8 elements in each of kRows rows.
template <int kSize>
struct Staged {
  static constexpr int kLanesPerRow = kSize % 32 ? 4 : 8, kRows = kLanesPerRow / 2;
  using Rows = uint4[kRows];

  JSA_DEVICE static int row(int i) { return lane() / kLanesPerRow + 16 / kRows * i; }
};

// Scales a fragment's rows and rounds them to 16 bits. They pass through the warp's own `staging`,
// so that each leaves in whole cache lines, by `write(column, Staged::Rows)`.
template <typename T, int kSize, typename Write>
JSA_DEVICE void stage_fragment(const float (&fragment)[kSize], const float (&factor)[2],
                               char* staging, Write write) {
  using Share = Staged<kSize>;
  constexpr int kPieces = Share::kLanesPerRow;
  const auto offset = [](int row, int piece) { return row * 128 + (piece ^ row % 8) * 16; };
  const int own_piece = lane() % kPieces;
  JSA_UNROLL
  for (int first_piece = 0; first_piece < kSize / 4; first_piece += kPieces) {
    JSA_UNROLL
    for (int piece = 0; piece < kPieces; piece += 2) {
      const float* entries = fragment + 4 * (first_piece + piece);
      uint32_t packed[4];
      JSA_UNROLL
      for (int i = 0; i < 4; ++i) {
        packed[i] =
            pack_pair<T>(entries[2 * i] * factor[i % 2], entries[2 * i + 1] * factor[i % 2]);
      }
      store_matrices(packed, [&](int row, int next) {
        return shared_address(staging) + offset(row, piece + next);
      });
    }
    __syncwarp();
    typename Share::Rows rows;
    JSA_UNROLL
    for (int i = 0; i < Share::kRows; ++i)
      rows[i] = *reinterpret_cast<uint4*>(staging + offset(Share::row(i), own_piece));
    write((first_piece + own_piece) * 8, rows);
    __syncwarp();
  }
}

// own + share * earlier, in eight elements.
template <typename T>
JSA_DEVICE uint4 blend(uint4 own, uint4 earlier, float share) {
  const auto pair = [share](uint32_t a, uint32_t b) {
    const auto x = reinterpret_cast<Vector<T, 2>&>(a), y = reinterpret_cast<Vector<T, 2>&>(b);
    return pack_pair<T>(fmaf(float(y.value[0]), share, float(x.value[0])),
                        fmaf(float(y.value[1]), share, float(x.value[1])));
  };
  return {pair(own.x, earlier.x), pair(own.y, earlier.y), pair(own.z, earlier.z),
          pair(own.w, earlier.w)};
}

// No other thread adds there. Hopper's reduction only spares this one the wait for a load.
template <typename T>
JSA_DEVICE void add_to(uint4* target, uint4 data) {
#if __CUDA_ARCH__ >= 900
#define JSA_REDUCE(NAME)                                                                   \
  asm volatile("red.global.add.noftz.v4." NAME "x2 [%0], {%1, %2, %3, %4};" ::"l"(target), \
               "r"(data.x), "r"(data.y), "r"(data.z), "r"(data.w)                          \
               : "memory")
  if constexpr (std::is_same_v<T, __half>) {
    JSA_REDUCE("f16");
  } else {
    JSA_REDUCE("bf16");
  }
#undef JSA_REDUCE
#else
  *target = blend<T>(data, *target, 1);
#endif
}

// Stores a fragment at the 16 places from `first_place` on, or adds it to a result that
// accumulates. With `earlier_share` (see RowTotals), what that held is scaled first.
template <typename T, bool kMayMove = true, int kSize>
JSA_DEVICE void store_fragment(const float (&fragment)[kSize], const float (&factor)[2],
                               char* staging, const Tensor& target, int batch, int first_place,
                               int head, int first_column = 0,
                               const float* earlier_share = nullptr) {
  using Share = Staged<kSize>;
  const int address = target.address<kMayMove>(batch, first_place + lane() % 16);
  int tokens[Share::kRows];
  JSA_UNROLL
  for (int i = 0; i < Share::kRows; ++i) {
    tokens[i] = kMayMove ? __shfl_sync(kAllLanes, address, Share::row(i))
                         : target.address<false>(batch, first_place + Share::row(i));
  }
  T* const start = target.result_row<T>(batch, 0, head) + first_column;

  stage_fragment<T>(fragment, factor, staging, [&](int column, typename Share::Rows& rows) {
    const auto for_each_row = [&](auto visit) {
      JSA_UNROLL
      for (int i = 0; i < Share::kRows; ++i) {
        if (tokens[i] >= 0 && first_column + column < target.width)
          visit(i, reinterpret_cast<uint4*>(at_token(start + column, target, tokens[i])));
      }
    };
    if (kMayMove && target.accumulates && !earlier_share)
      return for_each_row([&](int i, uint4* place) { add_to<T>(place, rows[i]); });
    if (kMayMove && target.accumulates) {
      typename Share::Rows earlier = {};
      for_each_row([&](int i, uint4* place) { earlier[i] = *place; });
      JSA_UNROLL
      for (int i = 0; i < Share::kRows; ++i) {
        const int row = Share::row(i), holder = row % 8 * 4 + row / 8;
        rows[i] = blend<T>(rows[i], earlier[i], __shfl_sync(kAllLanes, *earlier_share, holder));
      }
    }
    for_each_row([&](int i, uint4* place) { *place = rows[i]; });
  });
}

}  // namespace jsa::cuda

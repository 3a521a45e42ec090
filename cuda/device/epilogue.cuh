// The epilogue: stores fragments in 16 bits, each row at its own token's address.
#pragma once

#include "common/sums.h"
#include "cuda/device/fragment.cuh"

namespace jsa::cuda {

constexpr int kStoreStagingBytes = 16 * 128;

// A row of a 16-bit tensor. A negative token gives an address that must not be used.
template <typename T>
JSA_DEVICE T* at_token(T* start, const Tensor& tensor, int token) {
  uint32_t stride = 2 * tensor.heads * tensor.pitch;
  asm("" : "+r"(stride));  // keeps the address below to one instruction instead of three
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(start) +
                              uint64_t{stride} * static_cast<uint32_t>(token));
}

// How a warp reads a staged fragment back: a lane has 8 elements in each of kRows rows.
template <int kSize>
struct Staged {
  static constexpr int kLanesPerRow = kSize % 32 ? 4 : 8, kRows = kLanesPerRow / 2;
  using Rows = uint4[kRows];

  JSA_DEVICE static int row(int i) { return lane() / kLanesPerRow + 16 / kRows * i; }
  JSA_DEVICE static int first_column() { return lane() % kLanesPerRow * 8; }
};

// Scales a fragment's rows and rounds them to 16 bits. They pass through the warp's own `staging`
// in shared memory, so that `write(column, Staged::Rows)` stores them in whole cache lines.
template <typename T, int kSize, typename Write>
JSA_DEVICE void stage_fragment(const float (&fragment)[kSize], const float (&factor)[2],
                               char* staging, Write write) {
  using Layout = Staged<kSize>;
  constexpr int kVectors = Layout::kLanesPerRow;
  const auto offset = [](int row, int vector) { return row * 128 + (vector ^ row % 8) * 16; };
  const int own_vector = lane() % kVectors;
  JSA_UNROLL
  for (int first_vector = 0; first_vector < kSize / 4; first_vector += kVectors) {
    JSA_UNROLL
    for (int vector = 0; vector < kVectors; vector += 2) {
      const float* entries = fragment + 4 * (first_vector + vector);
      uint32_t packed[4];
      JSA_UNROLL
      for (int i = 0; i < 4; ++i) {
        packed[i] =
            pack_pair<T>(entries[2 * i] * factor[i % 2], entries[2 * i + 1] * factor[i % 2]);
      }
      store_matrices(packed, [&](int row, int next) {
        return shared_address(staging) + offset(row, vector + next);
      });
    }
    __syncwarp();
    typename Layout::Rows rows;
    JSA_UNROLL
    for (int i = 0; i < Layout::kRows; ++i)
      rows[i] = *reinterpret_cast<uint4*>(staging + offset(Layout::row(i), own_vector));
    write((first_vector + own_vector) * 8, rows);
    __syncwarp();
  }
}

// own + earlier_factor * earlier, for eight 16-bit elements.
template <typename T>
JSA_DEVICE uint4 blend(uint4 own, uint4 earlier, float earlier_factor) {
  const auto pair = [earlier_factor](uint32_t a, uint32_t b) {
    const auto x = reinterpret_cast<Vector<T, 2>&>(a), y = reinterpret_cast<Vector<T, 2>&>(b);
    return pack_pair<T>(fmaf(float(y.value[0]), earlier_factor, float(x.value[0])),
                        fmaf(float(y.value[1]), earlier_factor, float(x.value[1])));
  };
  return {pair(own.x, earlier.x), pair(own.y, earlier.y), pair(own.z, earlier.z),
          pair(own.w, earlier.w)};
}

// No other thread adds to `target`. Hopper uses `red` only to avoid waiting for a load.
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

JSA_DEVICE void add_four(float* sums, float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(a), "f"(b), "f"(c),
               "f"(d));
#else
  add_atomically(sums[0], a), add_atomically(sums[1], b);
  add_atomically(sums[2], c), add_atomically(sums[3], d);
#endif
}

// The tokens that a fragment's rows are stored at, for any result with `target`'s addresses. The
// constructor starts a load that only the first use waits for. Without kMayReorder, tokens must be
// in their own order, and results must not accumulate.
template <bool kMayReorder = true>
class RowTokens {
 public:
  RowTokens() = default;
  JSA_DEVICE RowTokens(const Tensor& target, int batch, int first_place)
      : own_(kMayReorder ? target.unchecked_address(batch, first_place + fragment_row(lane() % 2))
                         : first_place) {}

  // A lane keeps per-row values for `fragment_row(lane() % 2)`. Returns a lane that has `row`'s.
  JSA_DEVICE static int holder(int row) { return row % 8 * 4 + row / 8; }

  JSA_DEVICE int own(const Tensor& target) const {
    return target.checked(kMayReorder ? own_ : own_ + fragment_row(lane() % 2));
  }

  JSA_DEVICE int of_row(const Tensor& target, int row) const {
    return target.checked(kMayReorder ? __shfl_sync(kAllLanes, own_, holder(row)) : own_ + row);
  }

 private:
  int own_;
};

// Where one head's fragment of kSize entries is stored, from `first_column` on.
template <typename T, int kSize, bool kMayReorder = true>
class FragmentTarget {
  using Layout = Staged<kSize>;

 public:
  using Rows = typename Layout::Rows;

  JSA_DEVICE FragmentTarget(const Tensor& target, const RowTokens<kMayReorder>& tokens, int batch,
                            int head, int first_column = 0)
      : target_(target),
        start_(target.result_row<T>(batch, 0, head) + first_column),
        columns_(target.width - first_column) {
    JSA_UNROLL
    for (int i = 0; i < Layout::kRows; ++i) tokens_[i] = tokens.of_row(target, Layout::row(i));
  }

  // Stores the fragment, or adds it if the result accumulates.
  JSA_DEVICE void store(const float (&fragment)[kSize], const float (&factor)[2],
                        char* staging) const {
    stage_fragment<T>(fragment, factor, staging, [&](int column, Rows& rows) {
      if (kMayReorder && target_.accumulates) {
        for_each_row(column, [&](int i, uint4* address) { add_to<T>(address, rows[i]); });
      } else {
        for_each_row(column, [&](int i, uint4* address) { *address = rows[i]; });
      }
    });
  }

  // Loads this lane's vectors of what the result holds, or zeros if it does not accumulate.
  JSA_DEVICE void load(Rows& earlier, int column = Layout::first_column()) const {
    JSA_UNROLL
    for (uint4& row : earlier) row = {};
    if (kMayReorder && target_.accumulates)
      for_each_row(column, [&](int i, uint4* address) { earlier[i] = *address; });
  }

  // As `store`, but first scales what the result held by `earlier_factor`, which each lane passes
  // for its own row (see `holder`). `loaded` may have those earlier values from `load`, if the
  // fragment is narrow enough to be staged in one round.
  JSA_DEVICE void merge(const float (&fragment)[kSize], const float (&factor)[2], char* staging,
                        float earlier_factor, const Rows* loaded = nullptr) const {
    stage_fragment<T>(fragment, factor, staging, [&](int column, Rows& rows) {
      if (kMayReorder && target_.accumulates) {
        Rows earlier;
        if (!loaded) load(earlier, column);
        JSA_UNROLL
        for (int i = 0; i < Layout::kRows; ++i) {
          rows[i] =
              blend<T>(rows[i], loaded ? (*loaded)[i] : earlier[i],
                       __shfl_sync(kAllLanes, earlier_factor, RowTokens<>::holder(Layout::row(i))));
        }
      }
      for_each_row(column, [&](int i, uint4* address) { *address = rows[i]; });
    });
  }

 private:
  template <typename Visit>
  JSA_DEVICE void for_each_row(int column, Visit visit) const {
    JSA_UNROLL
    for (int i = 0; i < Layout::kRows; ++i) {
      if (tokens_[i] >= 0 && column < columns_)
        visit(i, reinterpret_cast<uint4*>(at_token(start_ + column, target_, tokens_[i])));
    }
  }

  const Tensor& target_;
  T* const start_;
  const int columns_;
  int tokens_[Layout::kRows];
};

// Stores a fragment in float32, for a result that `is_wide`.
template <int kSize, bool kMayReorder>
JSA_DEVICE void store_wide(const float (&fragment)[kSize], const float (&factor)[2],
                           const Tensor& target, const RowTokens<kMayReorder>& tokens, int batch,
                           int head, int first_column) {
  JSA_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int token = tokens.of_row(target, fragment_row(half)),
              first = first_column + fragment_column(0);
    float2* const row =
        reinterpret_cast<float2*>(target.result_row<float>(batch, greater(token, 0), head) + first);
    JSA_UNROLL
    for (int j = 0; j < kSize / 4; ++j) {
      if (token < 0 || first + 8 * j >= target.width) continue;
      const float2 earlier = target.accumulates ? row[4 * j] : float2{};
      const float* const pair = fragment + 4 * j + 2 * half;
      row[4 * j] = {pair[0] * factor[half] + earlier.x, pair[1] * factor[half] + earlier.y};
    }
  }
}

// Stores dK or dV, the only results that may be float32 (`is_wide`).
template <typename T, int kSize, bool kMayReorder>
JSA_DEVICE void store_by_key(const float (&fragment)[kSize], float factor, char* staging,
                             const Tensor& target, const RowTokens<kMayReorder>& tokens, int batch,
                             int head, int first_column) {
  if (std::is_same_v<T, __half> && target.is_wide)
    return store_wide(fragment, {factor, factor}, target, tokens, batch, head, first_column);
  FragmentTarget<T, kSize, kMayReorder>(target, tokens, batch, head, first_column)
      .store(fragment, {factor, factor}, staging);
}

template <typename T, bool kMayReorder = true, int kSize>
JSA_DEVICE void store_fragment(const float (&fragment)[kSize], const float (&factor)[2],
                               char* staging, const Tensor& target, int batch, int first_place,
                               int head, int first_column = 0) {
  const RowTokens<kMayReorder> tokens(target, batch, first_place);
  FragmentTarget<T, kSize, kMayReorder>(target, tokens, batch, head, first_column)
      .store(fragment, factor, staging);
}

}  // namespace jsa::cuda

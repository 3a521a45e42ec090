// A subwarp is a few lanes of a warp that hold one token's row between them, in 16-byte vectors. It
// takes kRound pairs at a time, a "round". Scalar work, such as finding a pair's token or its
// weight, is done for a whole round at once, each pair in its own kLanesPerPair lanes.
#pragma once

#include "common/pair_rules.h"
#include "cuda/device/softmax.cuh"

namespace jsa::cuda::rows {

// All lanes of a warp must call the functions that shuffle. Only kGeneral supports blocks and
// keywords.
template <typename T_, int kLanes_, int kVectors, int kRound_, bool kGeneral>
struct Subwarp {
  using T = T_;
  using Real = RealOf<T>;
  static constexpr int kLanes = kLanes_, kRound = kRound_;
  static constexpr int kPerVector = 16 / sizeof(T);
  static constexpr int kSize = kVectors * kPerVector;  // the elements that one lane holds
  static constexpr int kColumns = kLanes * kSize;
  static constexpr int kLanesPerPair = kLanes / kRound;

  static constexpr bool kIsPlain = !kGeneral;

  using Walk = RowWalk<kGeneral>;
  using Pair = typename Walk::Pair;
  using Sums = Real[kSize];

  JSA_DEVICE static int member() { return threadIdx.x % kLanes; }
  JSA_DEVICE static int own_pair() { return member() / kLanesPerPair; }
  JSA_DEVICE static bool leads_pair() { return member() % kLanesPerPair == 0; }

  JSA_DEVICE static int column(int i) {
    return (i / kPerVector * kLanes + member()) * kPerVector + i % kPerVector;
  }

  // Broadcasts `value` from the lanes of one of the round's pairs.
  template <typename Value>
  JSA_DEVICE static Value of_pair(int pair, Value value) {
    return kRound == 1 ? value : __shfl_sync(kAllLanes, value, pair * kLanesPerPair, kLanes);
  }

  template <typename Join>
  JSA_DEVICE static Real over_pairs(Real value, Join join) {
    JSA_UNROLL
    for (int step = kLanesPerPair; step < kLanes; step *= 2) {
      value = join(value, __shfl_xor_sync(kAllLanes, value, step));
    }
    return value;
  }

  // A lane's vectors of a row, in the stored dtype.
  struct Row {
    uint32_t words[4 * kVectors];

    JSA_DEVICE Real operator[](int i) const {
      if constexpr (std::is_same_v<T, double>) {
        return __hiloint2double(words[2 * i + 1], words[2 * i]);
      } else if constexpr (std::is_same_v<T, float>) {
        return __uint_as_float(words[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        return float(bit_cast<__half>(static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)));
      } else {
        return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
      }
    }
  };

  using Round = Row[kRound];

  // One head's rows of a tensor, from `first_column` on.
  class Head {
   public:
    Head() = default;
    JSA_DEVICE Head(const Tensor& t, int batch, int head, int first_column = 0)
        : start_(t.row<T>(batch, 0, head) + first_column + column(0)),
          stride_(t.heads * t.pitch * sizeof(T)),
          columns_left_(t.width - first_column - column(0)) {}

    // A table's rows, or zeros if it is empty.
    JSA_DEVICE Head(const Table& t, int batch, int query_head)
        : start_(t.of<T>(batch, query_head) + column(0)),
          stride_(t.columns * sizeof(T)),
          columns_left_(t.columns - column(0)) {}

    // Zero past the tensor's width, and for a negative token.
    JSA_DEVICE Row operator[](int token) const {
      Row row = {};
      load(row, token);
      return row;
    }

    // For a missing pair, `rows` keeps its old contents: clearing them would cost as much as the
    // load. So start from zeros, and give such a pair a weight of zero.
    template <int kCount>
    JSA_DEVICE void gather(Row (&rows)[kCount], int own_token, int first_pair = 0) const {
      JSA_UNROLL
      for (int i = 0; i < kCount; ++i) load(rows[i], of_pair(first_pair + i, own_token));
    }

   private:
    JSA_DEVICE void load(Row& row, int token) const {
      const char* source = reinterpret_cast<const char*>(start_) + int64_t{token} * stride_;
      JSA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        uint32_t* const w = row.words + 4 * v;
        asm volatile(
            "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n"
            "@p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
            : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
            : "l"(source + 16 * kLanes * v),
              "r"(int{token >= 0 && v * kLanes * kPerVector < columns_left_}));
      }
    }

    const T* start_;
    int stride_, columns_left_;
  };

  JSA_DEVICE static Real dot(const Row& a, const Row& b) {
    return sum_over<kLanes>(partial_dot(a, b));
  }

  // The dot product of `own` with the row of this lane's pair.
  JSA_DEVICE static Real dots(const Row& own, const Round& rows) {
    Real sums[kRound];
    JSA_UNROLL
    for (int pair = 0; pair < kRound; ++pair) sums[pair] = partial_dot(own, rows[pair]);
    return scatter_sums<kRound, kLanes>(sums);
  }

  // The same with a row of `own` for each pair.
  JSA_DEVICE static Real dots(const Round& own, const Round& rows) {
    Real sums[kRound];
    JSA_UNROLL
    for (int pair = 0; pair < kRound; ++pair) sums[pair] = partial_dot(own[pair], rows[pair]);
    return scatter_sums<kRound, kLanes>(sums);
  }

  // Adds the round's rows to `sums`, each times the weight that its pair's lanes hold.
  template <int kCount>
  JSA_DEVICE static void add(Sums& sums, Real own_weight, const Row (&rows)[kCount],
                             int first_pair = 0) {
    JSA_UNROLL
    for (int pair = 0; pair < kCount; ++pair) {
      const Real weight = of_pair(first_pair + pair, own_weight);
      JSA_UNROLL
      for (int i = 0; i < kSize; ++i) sums[i] += weight * rows[pair][i];
    }
  }

  template <typename Stored>
  JSA_DEVICE static void store(Stored* row, int width, const Sums& sums, Real factor) {
    JSA_UNROLL
    for (int first = 0; first < kSize; first += kPerVector) {
      Vector<Stored, kPerVector> rounded;
      JSA_UNROLL
      for (int i = 0; i < kPerVector; ++i) rounded.value[i] = Stored(sums[first + i] * factor);
      if (column(first) < width)
        *reinterpret_cast<decltype(rounded)*>(row + column(first)) = rounded;
    }
  }

  JSA_DEVICE static void save(Real* target, const Sums& sums, int width) {
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (column(i) < width) target[column(i)] = sums[i];
    }
  }

  JSA_DEVICE static void add_saved(Sums& sums, Real weight, const Real* source, int width) {
    JSA_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (column(i) < width) sums[i] += weight * source[column(i)];
    }
  }

 private:
  JSA_DEVICE static Real partial_dot(const Row& a, const Row& b) {
    Real sum = a[0] * b[0];
    JSA_UNROLL
    for (int i = 1; i < kSize; ++i) sum = fma(a[i], b[i], sum);
    return sum;
  }

  // The farthest lanes go first, so that a larger subwarp only adds zeros, and rounds a dot product
  // alike. That matters since the passes of one call may have different subwarps.
  template <int kCount>
  JSA_DEVICE static Real sum_over(Real value) {
    JSA_UNROLL
    for (int step = kCount / 2; step > 0; step /= 2) {
      value += __shfl_xor_sync(kAllLanes, value, step);
    }
    return value;
  }

  // A reduce-scatter: each half of the lanes takes half of the sums, so a round costs about one
  // shuffle a pair.
  template <int kCount, int kAmong>
  JSA_DEVICE static Real scatter_sums(const Real* sums) {
    if constexpr (kCount == 1) {
      return sum_over<kAmong>(sums[0]);
    } else {
      const bool upper = threadIdx.x & kAmong / 2;
      Real taken[kCount / 2];
      JSA_UNROLL
      for (int i = 0; i < kCount / 2; ++i) {
        const Real low = sums[i], high = sums[i + kCount / 2];
        taken[i] =
            (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kAmong / 2);
      }
      return scatter_sums<kCount / 2, kAmong / 2>(taken);
    }
  }
};

// The 16-byte vectors that a lane holds when a whole warp has the widest row, of 576 elements.
template <typename T>
constexpr int kMostVectors = ceil_div<int>(576 * sizeof(T), 16 * 32);

// One of three sizes, for rows of at most kVectors 16-byte vectors. By default it supports blocks
// and keywords.
template <typename T, int kVectors, bool kGeneral = true>
using GeneralSubwarp = Subwarp<T, kVectors <= 8 ? 8 : 32, kVectors <= 32 ? 1 : kMostVectors<T>,
                               kVectors <= 32 ? 4 : 1, kGeneral>;

}  // namespace jsa::cuda::rows

// Multiplies 16 rows of a chunk by some vectors. Lane 4r + w of a warp has half of word w in rows r
// and r + 8, so what it expands is a left operand of mma, with the columns in another order.
#pragma once

#include "cuda/device/mma.cuh"
#include "cuda/packed/words.cuh"

namespace jsa::cuda::packed {

constexpr int kTileRows = 16, kLaneColumns = kWordBits / 2;

// One chunk of several vectors in shared memory, in units of 16 bytes.
template <typename T>
struct VectorChunk {
  static constexpr int kPerUnit = 16 / sizeof(T), kUnits = kChunk / kPerUnit;
  uint32_t first;

  // Swizzled, so that the same unit of four words of two vectors lies in eight groups of banks.
  JSA_DEVICE uint32_t address(int vector, int unit) const {
    return first + 16 * (vector * kUnits + (unit ^ (unit / (kUnits / 4) + vector % 2 * 4)));
  }
};

// For 16-bit vectors.
template <typename T_, typename V_, int kVectors_>
class OnTensorCores {
 public:
  using T = T_;
  using V = V_;
  static constexpr int kVectors = kVectors_;

  // `column` is the lane's first, within the chunk.
  JSA_DEVICE void add(const HalfWord (&words)[2], VectorChunk<T> x, int column, int own_lane) {
    // Beside the sums of 64 vectors, ByPair would spill registers.
    std::conditional_t<(kVectors > 32), ByColumn<V>, ByPair<V>> rows[2] = {words[0], words[1]};
    JSA_UNROLL
    for (int unit = 0; unit < kLaneColumns / 8; ++unit) {
      uint32_t a[2][4];
      JSA_UNROLL
      for (int i = 0; i < 8; ++i)
        a[i / 4][i % 4] = rows[i % 2].template take_pair<T>(4 * unit + i / 2);
      const uint32_t address = x.address(own_lane / 4, column / 8 + unit);
      JSA_UNROLL
      for (int group = 0; group < kVectors / 8; ++group) {
        const uint4 b = load_shared<uint4>(address + 8 * group * kChunk * sizeof(T));
        multiply_add<T>(sums_ + 4 * group, a[0], b.x, b.y);
        multiply_add<T>(sums_ + 4 * group, a[1], b.z, b.w);
      }
    }
  }

  // Calls `store(vector, row, sum)`, in one lane for each.
  template <typename Store>
  JSA_DEVICE void finish(Store store) {
    JSA_UNROLL
    for (int i = 0; i < kVectors / 2; ++i)
      store(fragment_column(i), fragment_row(half_of(i)), sums_[i]);
  }

 private:
  float sums_[kVectors / 2] = {};
};

// For float32 vectors, which tensor cores would round.
template <typename V_, int kVectors_>
class InFloat {
 public:
  using T = float;
  using V = V_;
  static constexpr int kVectors = kVectors_;

  JSA_DEVICE void add(const HalfWord (&words)[2], VectorChunk<T> x, int column, int) {
    ByColumn<V> rows[2] = {words[0], words[1]};
    JSA_UNROLL
    for (int unit = 0; unit < kLaneColumns / 4; ++unit) {
      float w[4][2];
      JSA_UNROLL
      for (int i = 0; i < 8; ++i) w[i / 2][i % 2] = rows[i % 2].take(4 * unit + i / 2);
      JSA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto entries = load_shared<Vector<float, 4>>(x.address(v, column / 4 + unit));
        JSA_UNROLL
        for (int i = 0; i < 8; ++i) sums_[v][i % 2] += w[i / 2][i % 2] * entries.value[i / 2];
      }
    }
  }

  template <typename Store>
  JSA_DEVICE void finish(Store store) {
    JSA_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i) {
      const float sum = sum_over_row(sums_[i / 2][i % 2]);
      if (lane() % 4 == 0) store(i / 2, fragment_row(i % 2), sum);
    }
  }

 private:
  float sums_[kVectors][2] = {};
};

}  // namespace jsa::cuda::packed

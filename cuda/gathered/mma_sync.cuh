// The gathering kernels on mma.sync, for 16 or 32 owned rows.
#pragma once

#include "cuda/gathered/passes.cuh"
#include "cuda/mma/tile.cuh"

namespace jsa::cuda::gathered {

template <typename T_, int kHeadSize_, int kRows_>
struct Mma {
  using T = T_;
  static constexpr int kHeadSize = kHeadSize_, kRows = kRows_, kStepRows = 32;
  // Two fragments a warp halve the shared-memory reads of what is streamed, where registers allow.
  static constexpr int kFragments = kHeadSize == 64 ? kRows / 16 : 1;
  static constexpr int kThreads = 32 * kRows / (16 * kFragments);
  static constexpr int kKeyStages = kFragments;
  // For __launch_bounds__: caps registers so that as many blocks fit as shared memory allows.
  static constexpr int blocks(Pass pass) {
    return pass != Pass::kForward || kHeadSize > 64 ? 1 : kRows == 16 ? 16 : 12;
  }
  template <int kHeight>
  using Tile = mma::SharedTile<kHeight, kHeadSize>;

  // Whether there are registers to hold this many left operands (owned rows) through the loop.
  JSA_INLINE static constexpr bool holds(int operands) {
    return operands * kFragments * kHeadSize <= 128;
  }

  // A warp's owned rows, as the left operand of a product. The kernel has kOfAll such operands.
  template <int kOfAll>
  class Left {
   public:
    static constexpr int kVectors = Tile<kRows>::kVectors;

    JSA_DEVICE Left(const Tile<kRows>& tile, int first_row) : tile_(tile), first_row_(first_row) {
      JSA_UNROLL
      for (int i = 0; i < kFragments * kVectors; i += 2) {
        if (kIsHeld) tile_.load_left(held_[i / 2], first_row_, i / kVectors, i % kVectors);
      }
    }

    JSA_DEVICE void load_left(uint32_t (&left)[4], int, int fragment, int vector) const {
      if constexpr (kIsHeld) {
        JSA_UNROLL
        for (int i = 0; i < 4; ++i) left[i] = held_[(fragment * kVectors + vector) / 2][i];
      } else {
        tile_.load_left(left, first_row_, fragment, vector);
      }
    }

    JSA_DEVICE void start_times_transposed(float (&result)[kFragments][kStepRows / 2],
                                           const Tile<kStepRows>& right) const {
      mma::a_bt<T>(result, *this, first_row_, right);
    }

   private:
    static constexpr bool kIsHeld = holds(kOfAll);

    const Tile<kRows>& tile_;
    const int first_row_;
    uint32_t held_[kFragments * kVectors / 2][4];
  };

  template <int kSize>
  JSA_DEVICE static void start_add(float (&sums)[kFragments][kSize],
                                   const uint32_t (&left)[kFragments][kStepRows / 4],
                                   const Tile<kStepRows>& right, int first_column) {
    mma::add_a_b<T>(sums, left, right, first_column);
  }

  // mma.sync is synchronous, so the copies start first, and `wait` has nothing to do.
  template <typename Multiply, typename Copy>
  JSA_DEVICE static void overlap(Multiply multiply, Copy copy) {
    copy();
    multiply();
  }

  template <int kPending, typename... Arrays>
  JSA_DEVICE static void wait(Arrays&...) {}

  JSA_DEVICE static void publish_copies() {}
};

template <typename T, int kHeadSize>
using Of16Rows = Mma<T, kHeadSize, 16>;

// At head size 256, 32 rows would not fit in every chip's shared memory: the route asks for 16.
template <typename T, int kHeadSize>
using Of32Rows = Mma<T, kHeadSize, kHeadSize == 256 ? 16 : 32>;

}  // namespace jsa::cuda::gathered

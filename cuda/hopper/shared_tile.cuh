// The shared-memory layout that TMA writes and the tensor cores read.
#pragma once

#include "cuda/device/fragment.cuh"

namespace jsa::cuda::hopper {

// Tells wgmma where an operand is and how it is laid out.
struct Descriptor {
  uint32_t low, high;

  JSA_DEVICE uint64_t advanced(int bytes) const {
    return uint64_t{high} << 32 | (low + bytes / 16);
  }
};

// 16-bit elements, in slabs that hold 64 columns (32 in a tile that narrow). Within a slab, the
// 16-byte vectors of each row are swizzled against bank conflicts, in a pattern that repeats every
// 1024 bytes. A slab starts kSlabColumns after the one before: a product that reads across slabs
// must start at a slab's first column, so overlapping slabs give it other places to start.
template <int kRows_, int kColumns_, int kSlabColumns_ = lesser(kColumns_, 64)>
struct alignas(1024) SharedTile {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kSlabColumns = kSlabColumns_;
  static constexpr int kRowBytes = kColumns == 32 ? 64 : 128;
  static constexpr int kSlabs = ceil_div(kColumns, kSlabColumns), kSlabBytes = kRows * kRowBytes;
  static_assert(kColumns % 32 == 0 && kSlabColumns % 16 == 0);

  char bytes[kSlabs * kSlabBytes];

  // The byte offset before swizzling, which the hardware applies to descriptors by itself.
  JSA_DEVICE static constexpr int offset(int row, int column) {
    return column / kSlabColumns * kSlabBytes + row * kRowBytes + column % kSlabColumns * 2;
  }

  // The swizzled address of one of a row's 16-byte vectors.
  JSA_DEVICE uint32_t address(int row, int vector) const {
    const int swizzle = kRowBytes == 128 ? row % 8 : row / 2 % 4;
    return shared_address(bytes) + vector / 8 * kSlabBytes + row * kRowBytes +
           (vector % 8 ^ swizzle) * 16;
  }

  // For a K-major or an MN-major operand: the stride offset is 8 rows, the leading offset a slab.
  JSA_DEVICE Descriptor descriptor(int row = 0, int column = 0) const {
    constexpr uint32_t kSwizzleMode = kRowBytes == 128 ? 1 : 2;
    const uint32_t start = (shared_address(bytes) & 0x3FFFF) + offset(row, column);
    uint32_t low = start / 16 | kSlabBytes / 16 << 16;
    asm volatile("" : "+r"(low));  // else all descriptors are hoisted, and kept across the loop
    return {low, 8 * kRowBytes / 16 | kSwizzleMode << 30};
  }
};

// Some of a tile's rows, as an operand of wgmma.
template <int kRows_, typename Tile>
struct TileRows {
  static constexpr int kRows = kRows_, kColumns = Tile::kColumns;

  const Tile& tile;
  int first;

  JSA_DEVICE static constexpr int offset(int row, int column) { return Tile::offset(row, column); }

  JSA_DEVICE Descriptor descriptor(int row = 0, int column = 0) const {
    return tile.descriptor(first + row, column);
  }
};

}  // namespace jsa::cuda::hopper

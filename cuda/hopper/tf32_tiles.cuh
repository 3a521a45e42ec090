// Brings float32 rows into shared memory as wgmma's TF32 operands. They pass through registers for
// two reasons: the tensor cores would truncate them, and cannot transpose them.
#pragma once

#include "cuda/general/rows.cuh"
#include "cuda/hopper/shared_tile.cuh"

namespace jsa::cuda::hopper {

// Plane 0 is x in TF32, and plane 1 what that leaves out.
JSA_DEVICE uint32_t tf32_plane(float x, int plane) {
  uint32_t rounded;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  if (plane) asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x - __uint_as_float(rounded)));
  return rounded;
}

// The order of columns in a transposed tile, and so in a product with it. It spares the stores
// their bank conflicts. See ColumnsInOrder.
struct TransposedColumns {
  static constexpr int kRun = 4, kStride = 4;

  JSA_DEVICE static int column(int entry) {
    return entry / 16 * 32 + lane() % 4 * 8 + entry % 2 * 4 + entry / 4 % 4;
  }
};

// A thread's 4 x 4 entries of a tile of kRows rows. A warpgroup moves a tile in `units` of these.
template <int kRows>
class FloatBlock {
 public:
  JSA_DEVICE static constexpr int units(int columns) { return kRows * columns / (128 * 16); }

  // The even rows of eight, or the odd: as the A operand, a fragment holds those in its first four
  // columns and these in the next.
  JSA_DEVICE static int row(int i) { return quad() / 2 * 8 + quad() % 2 + 2 * i; }

  JSA_DEVICE void start_load(const general::Rows& rows, const float* head, const int (&tokens)[4],
                             int unit) {
    const int column = 32 * slab(unit) + 4 * member();
    const uint32_t stride = sizeof(float) * rows.tensor.heads * rows.tensor.pitch;
    JSA_UNROLL
    for (int i = 0; i < 4; ++i) {
      float* const x = entries_[i];
      x[0] = x[1] = x[2] = x[3] = 0;
      asm volatile(
          "{\n.reg .pred p;\nsetp.lt.u32 p, %5, %6;\n"
          "@p ld.global.nc.v4.f32 {%0, %1, %2, %3}, [%4];\n}"
          : "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3])
          : "l"(reinterpret_cast<const char*>(head + column) +
                uint64_t{stride} * uint32_t(tokens[i])),
            "r"(tokens[i]), "r"(column < rows.width() ? 1u << 31 : 0));
    }
  }

  template <typename Tile, int kPlanes>
  JSA_DEVICE void store(Tile (&planes)[kPlanes], int unit) const {
    JSA_UNROLL
    for (int i = 0; i < 4; ++i) {
      store_four<kPlanes>(planes->address(row(i), 8 * slab(unit) + member()), sizeof(Tile),
                          [&](int e) { return entries_[i][e]; });
    }
  }

  // Each plane has the columns in `kParts` tiles.
  template <typename Tile, int kPlanes, int kParts>
  JSA_DEVICE void store_transposed(Tile (&planes)[kPlanes][kParts], int unit) const {
    const int first = 32 * slab(unit) + member();
    const uint32_t top = planes[0][first / Tile::kRows].address(first % Tile::kRows, quad());
    JSA_UNROLL
    for (int e = 0; e < 4; ++e) {
      store_four<kPlanes>(top + Tile::offset(8 * e, 0), sizeof(planes[0]),
                          [&](int i) { return entries_[i][e]; });
    }
  }

 private:
  JSA_DEVICE static unsigned member() { return threadIdx.x % 8; }
  JSA_DEVICE static unsigned quad() { return threadIdx.x / 8 % (kRows / 4); }
  JSA_DEVICE static unsigned slab(int unit) {
    return unit * (64 / kRows) + threadIdx.x % 128 / (2 * kRows);
  }

  template <int kPlanes, typename Entry>
  JSA_DEVICE static void store_four(uint32_t address, int plane_bytes, Entry entry) {
    JSA_UNROLL
    for (int n = 0; n < kPlanes; ++n) {
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address + n * plane_bytes),
                   "r"(tf32_plane(entry(0), n)), "r"(tf32_plane(entry(1), n)),
                   "r"(tf32_plane(entry(2), n)), "r"(tf32_plane(entry(3), n))
                   : "memory");
    }
  }

  float entries_[4][4];
};

}  // namespace jsa::cuda::hopper

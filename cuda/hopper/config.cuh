// What the forward and backward kernels' Configs have in common.
#pragma once

namespace jsa::cuda::hopper {

// kInOrder compiles out reordered tokens and accumulating results, and kBare masking too. A warp
// scheduler has only two consumer warps, so on short block rows even a branch that is not taken
// costs time.
enum class Variant { kBare, kInOrder, kFull };

constexpr Variant with_masking(bool reorders) {
  return reorders ? Variant::kFull : Variant::kInOrder;
}

// Heads of 192 have values of 128, and all others have values as wide as their keys.
constexpr int value_size(int head_size) { return head_size == 192 ? 128 : head_size; }

}  // namespace jsa::cuda::hopper

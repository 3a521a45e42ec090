// The XLA FFI handlers that each compiled module defines.
#pragma once

namespace jsa {

struct Handlers {
  void* tile_forward;
  void* tile_backward;
  void* row_forward;
  void* row_backward;
  void* sddmm;
  void* spmm;
  void* softmax;
  void* softmax_tangent;
  void* transpose;
  void* packed_product;
  void* tile_tangent = nullptr;  // CUDA's only
};

Handlers handlers();

}  // namespace jsa

// Decodes the call of jax_sparse_attn/_backends/compiled/packed_call.py.
#pragma once

#include <utility>

#include "common/packed.h"
#include "common/xla_buffers.h"

namespace jsa {

struct PackedAttributes {
  std::string_view kernels, forms;
};

class PackedCall : public CallBuffers {
 public:
  using CallBuffers::CallBuffers;

  ffi::Error decode(PackedParams& p) {
    p.batch = begin(4, 1, /*trailing_rank=*/2);
    if (failed()) return error();
    const Buffer x = operand(0), bitmap = operand(1), offsets = operand(2), nonzeros = operand(3);
    read_types(p, x.element_type(), nonzeros.element_type());
    p.vectors = size(result(0), 0), p.rows = size(result(0), 1), p.columns = size(x, 1);
    p.x_batch = broadcast(x);
    p.bitmap_batch = broadcast(bitmap), p.nonzeros_batch = broadcast(nonzeros);
    p.x = x.untyped_data(), p.nonzeros = nonzeros.untyped_data();
    p.result = result(0).untyped_data();

    PackedMatrix& m = p.first;
    m.words = ceil_div(p.columns, kWordBits), m.chunks = ceil_div<int64_t>(p.columns, kChunk);
    m.capacity = size(nonzeros, /*axis=*/nonzeros.dims.size() < x.dims.size() ? 0 : 1);
    m.bitmap = words<uint64_t>(bitmap, p.bitmap_batch.count, int64_t{p.rows} * m.words);
    m.offsets = words<int32_t>(offsets, p.bitmap_batch.count, int64_t{p.rows} * m.chunks + 1);
    require(size(x, 0) == p.vectors && x.element_count() && nonzeros.element_count() &&
                result(0).element_count(),
            "the shapes of a packed product");

    // If the whole batch shares one matrix, fold the batch into the vectors, to read it only once.
    if (p.bitmap_batch.count == 1 && p.nonzeros_batch.count == 1 && p.x_batch.identity &&
        int64_t{p.batch} * p.vectors <= INT_MAX / 2) {
      p.vectors *= std::exchange(p.batch, 1);
    }
    return error();
  }

 private:
  void read_types(PackedParams& p, ffi::DataType x, ffi::DataType nonzeros) {
    const bool is_int8 = nonzeros == ffi::S8;
    p.dtype = dtype(x);
    p.stored = is_int8                 ? Stored::kInt8
               : nonzeros == ffi::BF16 ? Stored::kBFloat16
               : nonzeros == ffi::F16  ? Stored::kFloat16
                                       : Stored::kFloat32;
    require(p.dtype != DType::kFloat64 && (is_int8 || dtype(nonzeros) != DType::kFloat64) &&
                (is_int8 || nonzeros == x || x == ffi::F32) &&
                result(0).element_type() == (is_int8 ? ffi::F32 : x),
            "the dtypes of a packed product");
  }
};

}  // namespace jsa

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jsa::PackedAttributes, JSA_MEMBER(PackedAttributes, kernels),
                                      JSA_MEMBER(PackedAttributes, forms));

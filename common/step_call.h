// Decodes the calls of _backends/compiled/step_calls.py, and the transposition of lists.
#pragma once

#include "common/xla_buffers.h"

namespace jsa {

struct StepAttributes {
  double scale;
  bool by_key;
  int32_t queries, keys, block_queries, block_keys;
  int32_t chunks;  // see Scratch in cuda/workspace.h
  std::string_view kernels, forms;
};

struct TransposeAttributes {
  std::string_view forms;
};

class StepCall : public CallBuffers {
 public:
  using CallBuffers::CallBuffers;

  ffi::Error decode(StepParams& p, StepKind kind, const StepAttributes& a) {
    p.batch = begin(2 + kRowListArrays, 1);
    if (failed()) return error();
    const ffi::DataType type = result(0).element_type();
    p.dtype = dtype(type);
    p.scale = a.scale;
    p.lists = row_lists(2, a.by_key ? Axis::kKey : Axis::kQuery,
                        {a.queries, a.keys, a.block_queries, a.block_keys}, /*heads=*/1);
    p.lists.group = Divisor(INT_MAX);  // Kernels may treat slabs of columns as heads.
    require(!a.by_key || kind == StepKind::kSpmm, "the direction");

    const int width = size(operand(1), 2);
    const Tensor values{nullptr, {}, p.lists.num_entries, 1, 1 << p.lists.block_shift()};
    const Tensor owned{nullptr, {}, p.lists.own_tokens, 1, width};
    const Tensor gathered{nullptr, {}, p.lists.other_tokens, 1, width};
    const bool is_product = kind == StepKind::kSddmm || kind == StepKind::kSpmm;
    p.first = shaped_like(operand(0), kind == StepKind::kSddmm ? owned : values, type);
    p.second = shaped_like(operand(1), is_product ? gathered : values, type);
    p.result = full_result(0, kind == StepKind::kSpmm ? owned : values, type);
    return error();
  }

  // Transposing moves whole entries, so the lists are read as if their blocks were 1 x 1.
  ffi::Error decode(TransposeParams& p) {
    const int batch = begin(kRowListArrays, 3, /*trailing_rank=*/2);
    if (failed()) return error();
    const int heads = size(result(0), 0);
    p.num_block_rows = size(result(0), 1) - 1;
    p.lists = row_lists(0, Axis::kQuery, {size(operand(0), 1) - 1, p.num_block_rows, 1, 1}, heads);
    require(p.lists.batch.identity && p.lists.heads == heads, "the leading axes");
    p.matrices = int64_t{batch} * heads;
    p.offsets = words<int32_t>(result(0), p.matrices, p.num_block_rows + 1);
    p.indices = words<int32_t>(result(1), p.matrices, p.lists.num_entries);
    p.places = words<int32_t>(result(2), p.matrices, p.lists.num_entries);
    return error();
  }
};

}  // namespace jsa

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jsa::StepAttributes, JSA_MEMBER(StepAttributes, scale), JSA_MEMBER(StepAttributes, by_key),
    JSA_MEMBER(StepAttributes, queries), JSA_MEMBER(StepAttributes, keys),
    JSA_MEMBER(StepAttributes, block_queries), JSA_MEMBER(StepAttributes, block_keys),
    JSA_MEMBER(StepAttributes, chunks), JSA_MEMBER(StepAttributes, kernels),
    JSA_MEMBER(StepAttributes, forms));
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jsa::TransposeAttributes,
                                      JSA_MEMBER(TransposeAttributes, forms));

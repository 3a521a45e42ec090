// Decodes the call of jax_sparse_attn/_backends/compiled/selection_call.py.
#pragma once

#include "common/selection.h"
#include "common/xla_buffers.h"

namespace jsa {

struct SelectionAttributes {
  bool allow_tf32;
  std::string_view activation, kernels, forms;
};

class SelectionCall : public CallBuffers {
 public:
  using CallBuffers::CallBuffers;

  ffi::Error decode(SelectionParams& p, const SelectionAttributes& given) {
    const std::string_view activation = given.activation;
    p.allow_tf32 = given.allow_tf32;
    p.batch = begin(8, 1);
    if (failed()) return error();
    const ffi::DataType type = operand(0).element_type();
    const ffi::DataType real = type == ffi::F64 ? ffi::F64 : ffi::F32;
    p.dtype = dtype(type);
    p.query = tensor(operand(0), type), p.key = tensor(operand(1), type);
    if (failed()) return error();
    require(p.query.heads % p.key.heads == 0 && p.query.width == p.key.width,
            "the shapes of query and key");

    p.scale = table(operand(2), real, p.query.heads);
    p.weights = table(operand(3), real, p.query.heads);
    p.ranges = table(operand(4), ffi::S32, p.key.heads);
    p.query_ids = table(operand(5), ffi::S32, p.key.heads);
    p.key_ids = table(operand(6), ffi::S32, p.key.heads);
    p.key_mask = table(operand(7), ffi::PRED, p.key.heads);
    p.chosen = table(result(0), ffi::S32, p.key.heads);
    require(p.chosen.heads == p.key.heads && p.chosen.rows == p.query.tokens &&
                p.chosen.columns <= INT_MAX / 4,
            "the shape of the chosen keys");

    p.activation = activation == "relu"      ? Activation::kRelu
                   : activation == "softmax" ? Activation::kSoftmax
                                             : Activation::kNone;
    require(p.activation != Activation::kNone || activation.empty(), "the activation");
    return error();
  }
};

}  // namespace jsa

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jsa::SelectionAttributes,
                                      JSA_MEMBER(SelectionAttributes, allow_tf32),
                                      JSA_MEMBER(SelectionAttributes, activation),
                                      JSA_MEMBER(SelectionAttributes, kernels),
                                      JSA_MEMBER(SelectionAttributes, forms));

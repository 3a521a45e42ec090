// A custom call's buffer, with the shape that it would have on a single device.
#pragma once

#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jsa {

namespace ffi = xla::ffi;

// How a buffer was reshaped for XLA's partitioner, which needs groups of heads as a leading axis;
// see jax_sparse_attn/_backends/compiled/partitioned_call.py.
enum class Form : char {
  kPlain = '.',
  kByToken = 't',  // [batch, groups, tokens, heads, ...], stored with the tokens first
  kTable = 'h',    // [batch, groups, heads, ...]
  kShared = 's',   // with no batch and no heads
};

struct Buffer : ffi::AnyBuffer {
  Buffer(const ffi::AnyBuffer& buffer, Form form, size_t batch_rank)
      : ffi::AnyBuffer(buffer), dims(buffer.dimensions().begin(), buffer.dimensions().end()) {
    const size_t heads = batch_rank + (form == Form::kByToken ? 2 : 1);
    if (form == Form::kShared) {
      dims.insert(dims.begin(), batch_rank + 1, 1);
    } else if (form != Form::kPlain && heads < dims.size()) {
      dims[heads] *= dims[batch_rank];
      dims.erase(dims.begin() + batch_rank);
    }
  }

  std::vector<int64_t> dims;
};

}  // namespace jsa

// Decodes the operands that jax_sparse_attn/_backends/custom_calls.py passes. Python has checked
// the user's arguments; this repeats only what protects memory. All sizes come from the buffers.
#pragma once

#include <algorithm>
#include <climits>
#include <string>
#include <string_view>
#include <type_traits>

#include "common/attention_params.h"
#include "common/handlers.h"
#include "xla/ffi/api/ffi.h"

namespace jsa {

namespace ffi = xla::ffi;

struct Attributes {
  double scale;
  bool is_causal;
  bool allow_tf32;
  std::string_view kernels;
};

class CallDecoder {
 public:
  CallDecoder(ffi::RemainingArgs operands, ffi::RemainingRets results, const Attributes& attributes)
      : operands_(operands), results_(results), attributes_(attributes) {}

  template <typename Params>
  ffi::Error decode(Params& p) {
    constexpr bool kBackward = std::is_base_of_v<Gradients, Params>;
    constexpr bool kByRows = std::is_base_of_v<RowParams, Params>;
    constexpr size_t kListArrays = kByRows ? 2 : 4, kFirstList = 4;
    constexpr size_t kOperands = kFirstList + (kBackward ? 2 * kListArrays + 4 : kListArrays);
    if (!begin(p, kOperands, /*num_results=*/kBackward ? 3 + kByRows : 2)) return error();
    read_lists(p.by_query, kFirstList, p, p.query.tokens);
    if constexpr (kBackward) {
      read_lists(p.by_key, kFirstList + kListArrays, p, p.key.tokens);
      read_gradients(p, p, kOperands - 4);
      if constexpr (kByRows) {
        require(p.d_key.heads == p.key.heads && p.by_key.num_entries == p.by_query.num_entries,
                "the shapes by key");
        p.delta = full_result(3, p.lse, lse_type());
      }
    } else {
      p.out = full_result(0, p.out, data_type_);
      p.lse = full_result(1, p.lse, lse_type());
    }
    return error();
  }

  // The last result; call after a successful decode.
  ffi::AnyBuffer workspace() const { return result(results_.size() - 1); }

 private:
  using Dims = ffi::AnyBuffer::Dimensions;

  void read_gradients(Problem& p, Gradients& g, size_t first) {
    p.out = shaped_like(operand(first), p.out, data_type_);
    p.lse = shaped_like(operand(first + 1), p.lse, lse_type());
    g.d_out = shaped_like(operand(first + 2), p.out, data_type_);
    g.d_lse = shaped_like(operand(first + 3), p.lse, lse_type());
    g.d_query = full_result(0, p.query, data_type_);

    Tensor key_like = p.key, value_like = p.value;
    const int heads = key_like.heads = value_like.heads = tensor(result(1), data_type_).heads;
    require(heads > 0 && heads % p.key.heads == 0 && p.query.heads % heads == 0, "d_key's heads");
    g.d_key = full_result(1, key_like, data_type_);
    g.d_value = full_result(2, value_like, data_type_);
  }

  // Decodes what both passes share, and the shapes that out and lse must have.
  bool begin(Problem& p, size_t num_operands, size_t num_results) {
    if (!require(operands_.size() == num_operands && results_.size() >= num_results &&
                     result(0).dimensions().size() >= 3,
                 "the number of operands")) {
      return false;
    }
    full_shape_ = result(0).dimensions();
    rank_ = full_shape_.size() - 3;
    int64_t batch = 1;
    for (size_t axis = 0; axis < rank_; ++axis) batch *= full_shape_[axis];
    data_type_ = operand(0).element_type();
    p.dtype = dtype();
    p.batch = static_cast<int>(batch);
    if (!require(batch > 0 && batch <= INT_MAX, "the batch size")) return false;

    p.query = tensor(operand(0), data_type_);
    p.key = tensor(operand(1), data_type_);
    p.value = tensor(operand(2), data_type_);
    if (!problem_.empty()) return false;
    require(p.query.heads % p.key.heads == 0 && p.query.width == p.key.width &&
                p.value.heads == p.key.heads && p.value.tokens == p.key.tokens,
            "the shapes of query, key and value");
    const int64_t lines = ceil_div(std::max(p.query.tokens, p.key.tokens), kTile);
    require(batch * p.query.heads <= INT_MAX / 4 / lines, "more than 2^29 lines of tiles");
    p.out = p.lse = p.query;
    p.out.width = p.value.width;
    p.lse.width = 1;

    p.cuts = cuts(operand(3), p.key.tokens);
    p.scale = attributes_.scale;
    p.allow_tf32 = attributes_.allow_tf32;
    return problem_.empty();
  }

  DType dtype() {
    if (data_type_ == ffi::BF16) return DType::kBFloat16;
    if (data_type_ == ffi::F16) return DType::kFloat16;
    require(data_type_ == ffi::F32 || data_type_ == ffi::F64, "the dtype");
    return data_type_ == ffi::F32 ? DType::kFloat32 : DType::kFloat64;
  }

  ffi::DataType lse_type() const { return data_type_ == ffi::F64 ? ffi::F64 : ffi::F32; }

  // The size of an axis after the batch axes; 1 past the last.
  int size(const ffi::AnyBuffer& buffer, size_t axis) {
    const Dims dims = buffer.dimensions();
    const int64_t value = rank_ + axis < dims.size() ? dims[rank_ + axis] : 1;
    require(value <= INT_MAX - kTile, "an axis longer than 2^31");
    return static_cast<int>(value);
  }

  Broadcast broadcast(const ffi::AnyBuffer& buffer) {
    const Dims dims = buffer.dimensions();
    Broadcast map{{}, /*num_spans=*/0, /*count=*/1, /*identity=*/true};
    if (!require(dims.size() > rank_, "an operand's rank")) return map;
    int divisor = 1;
    bool span_is_open = false;
    for (size_t axis = rank_; axis-- > 0; divisor *= static_cast<int>(full_shape_[axis])) {
      if (dims[axis] != full_shape_[axis]) {
        require(dims[axis] == 1, "an operand's batch axes");
        map.identity = span_is_open = false;
      } else if (dims[axis] > 1) {
        if (!span_is_open) {
          if (!require(map.num_spans < Broadcast::kMaxSpans, "too many nested vmaps")) break;
          map.spans[map.num_spans++] = {divisor, 1};
          span_is_open = true;
        }
        map.spans[map.num_spans - 1].size *= static_cast<int>(dims[axis]);
        map.count *= static_cast<int>(dims[axis]);
      }
    }
    return map;
  }

  Tensor tensor(const ffi::AnyBuffer& buffer, ffi::DataType type) {
    require(buffer.element_type() == type && buffer.element_count() > 0, "a dtype or empty array");
    return {buffer.untyped_data(), broadcast(buffer), size(buffer, 0), size(buffer, 1),
            size(buffer, 2)};
  }

  Tensor shaped_like(const ffi::AnyBuffer& buffer, const Tensor& like, ffi::DataType type) {
    const Tensor t = tensor(buffer, type);
    require(t.tokens == like.tokens && t.heads == like.heads && t.width == like.width,
            "the shape of an output or gradient");
    return t;
  }

  Tensor full_result(size_t index, const Tensor& like, ffi::DataType type) {
    const Tensor t = shaped_like(result(index), like, type);
    require(t.batch.identity, "a result's batch axes");
    return t;
  }

  Cuts cuts(const ffi::AnyBuffer& key_bits, int keys) {
    Cuts cuts{attributes_.is_causal, nullptr, {}};
    if (key_bits.element_count() == 0) return cuts;
    cuts.key_bits_batch = broadcast(key_bits);
    cuts.key_bits = words<uint32_t>(key_bits, cuts.key_bits_batch.count,
                                    int64_t{ceil_div(keys, kTile)} * kWordsPerRow);
    return cuts;
  }

  // Returns the number of matrices.
  template <typename Lists>
  int64_t read_leading_axes(Lists& l, const ffi::AnyBuffer& buffer, const Problem& p) {
    l.batch = broadcast(buffer);
    l.heads = size(buffer, 0);
    require(l.heads > 0 && p.query.heads % l.heads == 0, "the plan's heads");
    return int64_t{l.batch.count} * l.heads;
  }

  void read_lists(TileLists& l, size_t first, const Problem& p, int tokens) {
    const ffi::AnyBuffer runs = operand(first + 2), bits = operand(first + 3);
    const int64_t matrices = read_leading_axes(l, operand(first), p);
    l.num_lines = ceil_div(tokens, kTile);
    l.num_runs = size(runs, 1);
    l.num_slots = size(bits, 1);
    l.order = words<int32_t>(operand(first), matrices, l.num_lines);
    l.offsets = words<int32_t>(operand(first + 1), matrices, l.num_lines + 1);
    l.runs = words<Run>(runs, matrices, l.num_runs);
    l.bits = words<uint32_t>(bits, matrices, int64_t{l.num_slots} * kTile * kWordsPerRow);
  }

  void read_lists(RowLists& l, size_t first, const Problem& p, int tokens) {
    const int64_t matrices = read_leading_axes(l, operand(first), p);
    l.num_lines = tokens;
    l.num_entries = size(operand(first + 1), 1);
    l.offsets = words<int32_t>(operand(first), matrices, tokens + 1);
    l.indices = words<int32_t>(operand(first + 1), matrices, l.num_entries);
  }

  template <typename T>
  const T* words(const ffi::AnyBuffer& buffer, int64_t matrices, int64_t per_matrix) {
    require(buffer.size_bytes() == matrices * per_matrix * sizeof(T), "the size of a plan array");
    return static_cast<const T*>(buffer.untyped_data());
  }

  ffi::AnyBuffer operand(size_t index) const { return *operands_.get<ffi::AnyBuffer>(index); }
  ffi::AnyBuffer result(size_t index) const { return **results_.get<ffi::AnyBuffer>(index); }

  bool require(bool condition, std::string_view subject) {
    if (!condition && problem_.empty()) problem_ = subject;
    return condition;
  }

  ffi::Error error() const {
    if (problem_.empty()) return ffi::Error::Success();
    return ffi::Error::InvalidArgument(
        "jax_sparse_attn's kernels cannot take this call, because of " + std::string(problem_));
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  Attributes attributes_;
  Dims full_shape_;
  size_t rank_ = 0;
  ffi::DataType data_type_{};
  std::string_view problem_;
};

}  // namespace jsa

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jsa::Attributes, ::xla::ffi::StructMember<double>("scale"),
                                      ::xla::ffi::StructMember<bool>("is_causal"),
                                      ::xla::ffi::StructMember<bool>("allow_tf32"),
                                      ::xla::ffi::StructMember<std::string_view>("kernels"));

// Reads the buffers of a custom call. Python has checked the user's arguments; this repeats only
// the checks that protect memory, and reports the first that fails.
#pragma once

#include <algorithm>
#include <climits>
#include <string>
#include <string_view>

#include "common/buffer.h"
#include "common/params.h"

namespace jsa {

#define JSA_RETURN_IF_FAILED(call)                                \
  do {                                                            \
    if (ffi::Error error = (call); error.failure()) return error; \
  } while (false)

#define JSA_MEMBER(Struct, name) ::xla::ffi::StructMember<decltype(jsa::Struct::name)>(#name)

// The version of the calls' operands and attributes, which exported programs hold. After any change
// to them, raise it, and CALL_VERSION in jax_sparse_attn/_backends/extensions.py.
constexpr int32_t kCallVersion = 8;

// A call's attributes are its "version", and the rest in a dictionary, "call".
template <typename Attributes>
ffi::Error read_attributes(ffi::Dictionary given, Attributes& attributes) {
  const auto version = given.get<int32_t>("version");
  if (!version.has_value()) return version.error();
  if (*version != kCallVersion) {
    return ffi::Error::InvalidArgument(
        "this program was made by another release of jax_sparse_attn: its calls have version " +
        std::to_string(*version) + ", and the installed kernels take version " +
        std::to_string(kCallVersion) + ". Export it again");
  }
  const auto call = given.get<Attributes>("call");
  if (!call.has_value()) return call.error();
  attributes = *call;
  return ffi::Error::Success();
}

// The shape of a row plan's matrix, and of its blocks.
struct Geometry {
  int32_t queries, keys, block_queries, block_keys;
};

class CallBuffers {
 public:
  // `forms` is empty, or has a Form for each operand and then each result.
  CallBuffers(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view forms)
      : operands_(operands), results_(results), forms_(forms) {}

  ffi::Error error() const {
    if (problem_.empty()) return ffi::Error::Success();
    return ffi::Error::InvalidArgument(
        "jax_sparse_attn's kernels cannot take this call, because of " + std::string(problem_));
  }

  // The last result; call after a successful decode.
  Buffer workspace() const { return result(results_.size() - 1); }

 protected:
  static constexpr size_t kRowListArrays = 5;

  // Checks the number of buffers, and returns the batch size. The batch axes are the first
  // result's, less its last `trailing_rank`.
  int begin(size_t num_operands, size_t num_results, size_t trailing_rank = 3) {
    const bool has_forms = forms_.size() == operands_.size() + results_.size();
    if (!require(operands_.size() == num_operands && results_.size() >= num_results &&
                     (has_forms || forms_.empty()),
                 "the number of operands")) {
      return 0;
    }
    full_shape_ = (*results_.get<ffi::AnyBuffer>(0))->dimensions();
    if (!require(full_shape_.size() >= trailing_rank + has_forms, "a result's rank")) return 0;
    rank_ = full_shape_.size() - trailing_rank - has_forms;
    int64_t batch = 1;
    for (size_t axis = 0; axis < rank_; ++axis) batch *= full_shape_[axis];
    require(batch > 0 && batch <= INT_MAX, "the batch size");
    return static_cast<int>(batch);
  }

  bool failed() const { return !problem_.empty(); }
  bool has_result(size_t index) const { return index < results_.size(); }

  int shift(int side) {
    const bool valid = side > 0 && side <= 8192 && !(side & (side - 1));
    return require(valid, "the block size") ? __builtin_ctz(side) : 0;
  }

  DType dtype(ffi::DataType type) {
    if (type == ffi::BF16) return DType::kBFloat16;
    if (type == ffi::F16) return DType::kFloat16;
    require(type == ffi::F32 || type == ffi::F64, "the dtype");
    return type == ffi::F32 ? DType::kFloat32 : DType::kFloat64;
  }

  // The size of an axis after the batch axes; 1 past the last.
  int size(const Buffer& buffer, size_t axis) {
    const int64_t value = rank_ + axis < buffer.dims.size() ? buffer.dims[rank_ + axis] : 1;
    require(value <= INT_MAX - kTile, "an axis longer than 2^31");
    return static_cast<int>(value);
  }

  Broadcast broadcast(const Buffer& buffer) {
    Broadcast map{{}, /*num_spans=*/0, /*count=*/1, /*identity=*/true};
    if (!require(buffer.dims.size() > rank_, "an operand's rank")) return map;
    int stride = 1;
    bool span_is_open = false;
    for (size_t axis = rank_; axis-- > 0; stride *= static_cast<int>(full_shape_[axis])) {
      const int64_t count = buffer.dims[axis];
      if (!require(count > 0 && full_shape_[axis] % count == 0, "an operand's batch axes")) break;
      const int sharers = full_shape_[axis] / count;
      if (sharers > 1) map.identity = span_is_open = false;
      if (count == 1) continue;
      if (!span_is_open) {
        if (!require(map.num_spans < Broadcast::kMaxSpans, "too many nested vmaps")) break;
        map.spans[map.num_spans++] = {Divisor(stride * sharers), Divisor(1)};
        span_is_open = true;
      }
      Divisor& span_size = map.spans[map.num_spans - 1].size;
      span_size = Divisor(span_size.value() * static_cast<int>(count));
      map.count *= static_cast<int>(count);
    }
    return map;
  }

  Tensor tensor(const Buffer& buffer, ffi::DataType type) {
    require(buffer.element_type() == type && buffer.element_count() > 0, "a dtype or empty array");
    require(int64_t{size(buffer, 1)} * size(buffer, 2) <= INT_MAX / 8, "a token of over 2 GiB");
    return {buffer.untyped_data(), broadcast(buffer), size(buffer, 0), size(buffer, 1),
            size(buffer, 2)};
  }

  // Checks that the buffer has the shape of `like`, whose addresses and flags the result keeps.
  Tensor shaped_like(const Buffer& buffer, Tensor like, ffi::DataType type) {
    const Tensor t = tensor(buffer, type);
    require(t.tokens == like.tokens && t.heads == like.heads && t.pitch == like.pitch,
            "the shape of an output or gradient");
    like.data = t.data, like.batch = t.batch;
    return like;
  }

  Tensor full_result(size_t index, const Tensor& like, ffi::DataType type) {
    const Tensor t = shaped_like(result(index), like, type);
    require(t.batch.identity, "a result's batch axes");
    return t;
  }

  // Returns the number of matrices.
  int64_t read_leading_axes(Matrices& l, const Buffer& buffer, int heads) {
    l.batch = broadcast(buffer);
    l.heads = size(buffer, 0);
    if (require(l.heads > 0 && heads % l.heads == 0, "the plan's heads"))
      l.group = Divisor(heads / l.heads);
    return int64_t{l.batch.count} * l.heads;
  }

  // The table's number of heads must divide `heads`.
  Table table(const Buffer& buffer, ffi::DataType type, int heads) {
    Table t{};
    read_leading_axes(t, buffer, heads);
    t.data = buffer.untyped_data(), t.rows = size(buffer, 1), t.columns = size(buffer, 2);
    require(buffer.element_type() == type && t.size() > 0, "a table's dtype or size");
    return t;
  }

  RowLists row_lists(size_t first, Axis own, const Geometry& geometry, int heads) {
    RowLists l{};
    l.own = own;
    l.own_tokens = length(geometry.queries), l.own_shift = shift(geometry.block_queries);
    l.other_tokens = length(geometry.keys), l.other_shift = shift(geometry.block_keys);
    require(l.own_shift == 0 || l.other_shift >= 3, "the block size");
    require(l.own_tokens < INT_MAX - geometry.block_queries &&
                l.other_tokens < INT_MAX - geometry.block_keys,
            "a length that does not fit when it is rounded up to whole blocks");
    if (own == Axis::kKey) {
      std::swap(l.own_tokens, l.other_tokens);
      std::swap(l.own_shift, l.other_shift);
    }
    const int64_t matrices = read_leading_axes(l, operand(first), heads);
    l.num_block_rows = ceil_div(l.own_tokens, 1 << l.own_shift);
    l.num_entries = size(operand(first + 1), 1);
    require(l.num_entries > 0 && int64_t{l.num_entries} << l.other_shift <= kLongest,
            "the number of entries");
    l.offsets = words<int32_t>(operand(first), matrices, l.num_block_rows + 1);
    l.indices = words<int32_t>(operand(first + 1), matrices, l.num_entries);
    if (operand(first + 2).element_count()) {
      l.places = words<int32_t>(operand(first + 2), matrices, l.num_entries);
    }
    if (operand(first + 4).element_count()) {
      l.num_slots = size(operand(first + 4), 1);
      l.slots = words<int32_t>(operand(first + 3), matrices, l.num_entries);
      l.bits =
          words<uint32_t>(operand(first + 4), matrices, int64_t{l.num_slots} * l.words_per_block());
    }
    return l;
  }

  template <typename T>
  T* words(const Buffer& buffer, int64_t matrices, int64_t per_matrix) {
    require(buffer.size_bytes() == matrices * per_matrix * sizeof(T), "the size of a plan array");
    return static_cast<T*>(buffer.untyped_data());
  }

  Buffer operand(size_t index) const {
    return {*operands_.get<ffi::AnyBuffer>(index), form(index), rank_};
  }

  Buffer result(size_t index) const {
    return {**results_.get<ffi::AnyBuffer>(index), form(operands_.size() + index), rank_};
  }

  bool require(bool condition, std::string_view subject) {
    if (!condition && problem_.empty()) problem_ = subject;
    return condition;
  }

 private:
  static constexpr int kLongest = INT_MAX - 1023;

  Form form(size_t index) const { return forms_.empty() ? Form::kPlain : Form{forms_[index]}; }

  int length(int tokens) {
    return require(tokens > 0 && tokens <= kLongest, "a length") ? tokens : 1;
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  std::string_view forms_;
  ffi::AnyBuffer::Dimensions full_shape_;
  size_t rank_ = 0;
  std::string_view problem_;
};

}  // namespace jsa

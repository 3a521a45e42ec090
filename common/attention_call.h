// Decodes the attention calls of jax_sparse_attn/_backends/attention_calls.py.
#pragma once

#include <type_traits>

#include "common/xla_buffers.h"

namespace jsa {

struct AttentionAttributes {
  double scale;
  bool is_causal;
  bool allow_tf32;
  int32_t block_queries, block_keys;
  int32_t query_pieces, key_pieces;  // see cuda/launch.h
  std::string_view kernels;
};

class AttentionCall : public CallBuffers {
 public:
  AttentionCall(ffi::RemainingArgs operands, ffi::RemainingRets results,
                const AttentionAttributes& attributes)
      : CallBuffers(operands, results), attributes_(attributes) {}

  template <typename Params>
  ffi::Error decode(Params& p) {
    constexpr bool kBackward = std::is_base_of_v<Gradients, Params>;
    constexpr bool kByRows = std::is_base_of_v<RowParams, Params>;
    constexpr size_t kListArrays = kByRows ? kRowListArrays : 4, kFirstList = 4;
    constexpr size_t kOperands = kFirstList + (kBackward ? 2 * kListArrays + 4 : kListArrays);
    if (!read_problem(p, kOperands, /*num_results=*/kBackward ? 3 + kByRows : 2)) return error();
    read_lists(p.by_query, kFirstList, p, Axis::kQuery);
    if constexpr (kBackward) {
      read_lists(p.by_key, kFirstList + kListArrays, p, Axis::kKey);
      read_gradients(p, p, kOperands - 4);
      if constexpr (kByRows) {
        require(p.d_key.heads == p.key.heads && p.by_key.num_entries == p.by_query.num_entries,
                "the shapes by key");
        p.totals = p.lse;
        p.totals.width = 2;
        p.totals = full_result(3, p.totals, lse_type());
      }
    } else {
      p.out = full_result(0, p.out, data_type_);
      p.lse = full_result(1, p.lse, lse_type());
    }
    return error();
  }

 private:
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
  bool read_problem(Problem& p, size_t num_operands, size_t num_results) {
    p.batch = begin(num_operands, num_results);
    if (failed()) return false;
    data_type_ = operand(0).element_type();
    p.dtype = dtype(data_type_);
    p.query = tensor(operand(0), data_type_);
    p.key = tensor(operand(1), data_type_);
    p.value = tensor(operand(2), data_type_);
    if (failed()) return false;
    require(p.query.heads % p.key.heads == 0 && p.query.width == p.key.width &&
                p.value.heads == p.key.heads && p.value.tokens == p.key.tokens,
            "the shapes of query, key and value");
    if (failed()) return false;
    p.group = Divisor(p.query.heads / p.key.heads);
    const int64_t lines = ceil_div(std::max(p.query.tokens, p.key.tokens), kTile);
    require(int64_t{p.batch} * p.query.heads <= INT_MAX / 4 / lines,
            "more than 2^29 lines of tiles");
    p.out = p.lse = p.query;
    p.out.width = p.value.width;
    p.lse.width = 1;

    p.cuts = cuts(operand(3), p.key.tokens);
    p.scale = attributes_.scale;
    p.allow_tf32 = attributes_.allow_tf32;
    return !failed();
  }

  ffi::DataType lse_type() const { return data_type_ == ffi::F64 ? ffi::F64 : ffi::F32; }

  Cuts cuts(const ffi::AnyBuffer& key_bits, int keys) {
    Cuts cuts{attributes_.is_causal, nullptr, {}};
    if (key_bits.element_count() == 0) return cuts;
    cuts.key_bits_batch = broadcast(key_bits);
    cuts.key_bits = words<uint32_t>(key_bits, cuts.key_bits_batch.count,
                                    int64_t{ceil_div(keys, kTile)} * kWordsPerRow);
    return cuts;
  }

  void read_lists(TileLists& l, size_t first, const Problem& p, Axis own) {
    const ffi::AnyBuffer runs = operand(first + 2), bits = operand(first + 3);
    const int64_t matrices = read_leading_axes(l, operand(first), p.query.heads);
    l.num_lines = ceil_div((own == Axis::kQuery ? p.query : p.key).tokens, kTile);
    l.num_runs = size(runs, 1);
    l.num_slots = size(bits, 1);
    l.order = words<int32_t>(operand(first), matrices, l.num_lines);
    l.offsets = words<int32_t>(operand(first + 1), matrices, l.num_lines + 1);
    l.runs = words<Run>(runs, matrices, l.num_runs);
    l.bits = words<uint32_t>(bits, matrices, int64_t{l.num_slots} * kTile * kWordsPerRow);
  }

  void read_lists(RowLists& l, size_t first, const Problem& p, Axis own) {
    const Geometry geometry{p.query.tokens, p.key.tokens, attributes_.block_queries,
                            attributes_.block_keys};
    l = row_lists(first, own, geometry, p.query.heads);
  }

  AttentionAttributes attributes_;
  ffi::DataType data_type_{};
};

}  // namespace jsa

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jsa::AttentionAttributes,
                                      ::xla::ffi::StructMember<double>("scale"),
                                      ::xla::ffi::StructMember<bool>("is_causal"),
                                      ::xla::ffi::StructMember<bool>("allow_tf32"),
                                      ::xla::ffi::StructMember<int32_t>("block_queries"),
                                      ::xla::ffi::StructMember<int32_t>("block_keys"),
                                      ::xla::ffi::StructMember<int32_t>("query_pieces"),
                                      ::xla::ffi::StructMember<int32_t>("key_pieces"),
                                      ::xla::ffi::StructMember<std::string_view>("kernels"));

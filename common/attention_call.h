// Decodes the attention calls of jax_sparse_attn/_backends/compiled/attention_calls.py.
#pragma once

#include <type_traits>

#include "common/program_reader.h"
#include "common/tile_walk.h"
#include "common/xla_buffers.h"

namespace jsa {

struct AttentionAttributes {
  double scale, dropout_rate;
  bool is_causal, allow_tf32, reproducible, keys_fall, gathers_queries, value_is_key, has_delta;
  std::string_view program;                      // see ProgramReader
  int32_t plan_rows, block_queries, block_keys;  // of the pattern
  // The Box of the queries' addresses, and of the keys'.
  int32_t query_rows, query_columns, query_row_stride, query_column_stride;
  int32_t key_rows, key_columns, key_row_stride, key_column_stride;
  int32_t num_matrices;
  int32_t value_width;  // how many of the value's columns are read
  int64_t shifts;       // for each bit matrix, two bytes: log2 of its block's queries and keys
  // The names of the optional operands, which come last. A space follows each name. If the call
  // accumulates, those named "earlier" are aliased to its first results.
  std::string_view operands;
  // The program's tables are the first optional operands, and its sums the first optional results.
  int32_t num_tables, num_sums;
  // Which result after the sums holds each edge feature's gradient, or -1. They may be the same.
  int32_t edge_key_result, edge_value_result;
  std::string_view forms;

  // The route: see jax_sparse_attn/_backends/route.py. On the CPU, `kernels` is an instruction set.
  std::string_view kernels, key_kernels, hopper_kernels, hopper_key_kernels;
  int32_t head_size, hopper_head_size;
  // The kernels that NVRTC compiles for the call: see cuda/compiled.h.
  std::string_view to_compile, hopper_to_compile;
  bool splits_keys;                   // see cuda/gathered/split_keys.cuh
  int32_t query_chunks, key_chunks;   // see Scratch in cuda/workspace.h
  int32_t heavy_queries, heavy_keys;  // see BlockRowOrder
};

class AttentionCall : public CallBuffers {
 public:
  AttentionCall(ffi::RemainingArgs operands, ffi::RemainingRets results,
                const AttentionAttributes& attributes)
      : CallBuffers(operands, results, attributes.forms), attributes_(attributes) {}

  // The operands are query, key and value, the lists by query, any lists by key, those of a
  // derivative, and then the optional ones. With `on_gpu`, a row plan may run on the gathering
  // kernels, and the call has the operands of both routes: for Hopper, and for any other GPU.
  template <typename Params>
  ffi::Error decode(Params& p, bool on_gpu = false) {
    constexpr bool kBackward = std::is_base_of_v<Gradients, Params>;
    constexpr bool kByRows = std::is_base_of_v<RowParams, Params>;
    constexpr bool kTangent = std::is_base_of_v<Tangents, Params>;
    constexpr bool kSecond = std::is_base_of_v<SecondOrder, Params>;
    constexpr size_t kFurther = kSecond ? 2 : kBackward ? 5 : kTangent ? 3 : 0;
    on_gpu_ = on_gpu, on_gpu_tiles_ = on_gpu && !kByRows;
    constexpr size_t kListArrays = kByRows ? kRowListArrays : 4, kFirstList = 3;
    const bool gathers = kByRows && on_gpu && attributes_.hopper_kernels != "rows";
    const bool only_gathers = gathers && attributes_.kernels != "rows";
    const bool by_entry = only_gathers && attributes_.gathers_queries;
    const bool has_pass_by_key =
        kBackward && attributes_.key_kernels != "atomics" && attributes_.key_kernels != "none";
    const bool has_lists_by_key =
        has_pass_by_key || by_entry || (kBackward && !(kByRows && on_gpu));
    const size_t further = kFirstList + (1 + has_lists_by_key) * kListArrays;
    first_optional_operand_ = further + kFurther;
    first_optional_result_ = kTangent ? 2 : 3 + (kBackward && kByRows && !kSecond);
    if (!read_problem(p)) return error();
    if (!kByRows) read_addresses(p);
    read_masking(p);
    read_program(p);
    // Except by entry, a lane of the gathering kernels holds one streamed token and reads that
    // token's row of bits, so they need the bit matrices of the axis that they do not own.
    if (!only_gathers || has_lists_by_key) read_matrices(p, Axis::kQuery);
    if (gathers ? !by_entry : kBackward && !kByRows) read_matrices(p, Axis::kKey);
    read_scores(p);
    read_lists(p.by_query, kFirstList, p, Axis::kQuery);
    if constexpr (kByRows || kBackward) {
      if (has_lists_by_key) read_lists(p.by_key, kFirstList + kListArrays, p, Axis::kKey);
    }
    if constexpr (kByRows) {
      if (gathers) read_gathering(p.query_order, p, p.by_query, attributes_.heavy_queries);
      require(!has_lists_by_key || p.by_key.num_entries == p.by_query.num_entries,
              "the lists by key");
      read_edges(p, kTangent || kSecond, kBackward);
      p.gathers_queries = by_entry;
      require(!by_entry || (p.by_query.own_shift == 0 && p.by_query.other_shift >= 5),
              "the block size");
    }
    if constexpr (kTangent) {
      read_tangents(p, p, further);
    } else if constexpr (kSecond) {
      read_second_order(p, p, p, further);
      require(!kByRows || p.d_key.heads == p.key.heads, "d_key's heads");
    } else if constexpr (kBackward) {
      read_outputs(p, further);
      p.d_lse = shaped_like(operand(further + 4), p.log_sum, lse_type());
      read_gradients(p, p, further + 3);
      if constexpr (kByRows) {
        require(p.d_key.heads == p.key.heads, "d_key's heads");
        require(p.only_measures || attributes_.key_kernels != "none", "the pass by key");
        if (only_gathers && has_pass_by_key && attributes_.key_kernels != "rows")
          read_gathering(p.key_order, p, p.by_key, attributes_.heavy_keys);
        p.totals = full_result(3, p.log_sum.with_width(4), lse_type());
      }
    } else {
      p.out = placed_result(0, p.out, data_type_);
      p.log_sum = placed_result(1, p.log_sum, lse_type());
      p.row_max = placed_result(2, p.row_max, lse_type());
    }
    require(operands_read_ == count(attributes_.operands), "an operand that they do not read");
    return error();
  }

  // The results that kernels add to. The program and the edges last as long as this object.
  const std::vector<ProgramReader::Sum>& sums() const { return sums_; }

 private:
  void read_outputs(Problem& p, size_t first) {
    p.out = shaped_like(operand(first), p.out, data_type_);
    p.log_sum = shaped_like(operand(first + 1), p.log_sum, lse_type());
    p.row_max = shaped_like(operand(first + 2), p.row_max, lse_type());
  }

  void read_direction(const Problem& p, Direction& along) {
    const auto read = [&](std::string_view name, const Tensor& like) {
      const int index = find(attributes_.operands, name);
      require(index >= 0 || !on_gpu_tiles_, "a missing tangent");
      if (index < 0) return Tensor{};
      ++operands_read_;
      return shaped_like(operand(first_optional_operand_ + index), like, data_type_);
    };
    along = {read("query_tangent", p.query), read("key_tangent", p.key),
             read("value_tangent", p.value)};
    require(!p.scores.program || p.scores.program->outputs.derivative >= 0, "the derivative");
  }

  void read_tangents(Problem& p, Tangents& t, size_t first) {
    t.d_out = placed_result(0, p.out, on_gpu_tiles_ ? data_type_ : lse_type());
    t.d_lse = placed_result(1, p.log_sum, lse_type());
    if (!on_gpu_tiles_ && data_type_ != lse_type() && require(has_result(2), "a missing result"))
      t.wide_out = placed_result(2, p.out, lse_type());
    read_outputs(p, first);
    read_direction(p, t.along);
  }

  void read_second_order(Problem& p, Gradients& g, SecondOrder& s, size_t first) {
    s.totals = shaped_like(operand(first), p.log_sum.with_width(SecondOrder::kColumns), lse_type());
    read_gradients(p, g, first + 1);
    read_direction(p, s.along);
    if (const ScoreProgram* program = p.scores.program)
      require(lesser(program->outputs.gradient, program->outputs.gradient_tangent) >= 0,
              "the derivative");
  }

  void read_edges(RowParams& p, bool with_tangents, bool with_gradients) {
    const auto checked = [&](const Table& t, const Tensor& like) {
      require(!t || (p.by_query.are_single_pairs() && t.rows >= p.by_query.num_entries &&
                     t.columns == like.width),
              "the shape of edge features");
      return t;
    };
    const auto read = [&](std::string_view name, const Tensor& like) {
      return checked(optional(name, data_type_, p), like);
    };
    const auto read_gradient = [&](int number, const Tensor& like) {
      const size_t index = first_optional_result_ + attributes_.num_sums + number;
      if (number < 0 || !require(has_result(index), "a missing result")) return Table{};
      const Buffer buffer = result(index);
      if (number == 0) edges_.gradients_are_wide = buffer.element_type() != data_type_;
      if (sums_.empty() || sums_.back().data != buffer.untyped_data())
        sums_.push_back({buffer.untyped_data(), static_cast<int64_t>(buffer.size_bytes()), false});
      return checked(
          table(buffer, edges_.gradients_are_wide ? lse_type() : data_type_, p.query.heads), like);
    };
    edges_.key = read("edge_key", p.key);
    edges_.value = read("edge_value", p.value);
    if (with_tangents) {
      edges_.key_tangent = read("edge_key_tangent", p.key);
      edges_.value_tangent = read("edge_value_tangent", p.value);
    }
    if (with_gradients) {
      edges_.d_key = read_gradient(attributes_.edge_key_result, p.key);
      edges_.d_value = read_gradient(attributes_.edge_value_result, p.value);
    }
  }

  void read_gathering(BlockRowOrder& order, Problem& p, const RowLists& lists, int heavy) {
    require(heavy >= 0 && heavy <= lists.num_block_rows, "the heavy block rows");
    order = {optional(sided("block_rows", lists.own), ffi::S32, p, 1, lists.num_block_rows), heavy};
    const Table& indices = side(p, lists.own).indices =
        optional(sided("indices", lists.own), ffi::S32, p, 1, lists.num_entries);
    require(bool{indices} == p.masking.any_arrays(), "the masked indices");
  }

  void read_gradients(Problem& p, Gradients& g, size_t d_out) {
    g.d_out = shaped_like(operand(d_out), p.out, data_type_);
    g.d_query = placed_result(0, p.query, data_type_);

    Tensor key_like = p.key, value_like = p.value.with_width(p.value.width);
    const int heads = key_like.heads = value_like.heads = size(result(1), 1);
    key_like.is_wide = value_like.is_wide = data_type_ == ffi::F16 && heads != p.key.heads;
    const ffi::DataType type = key_like.is_wide ? ffi::F32 : data_type_;
    require(heads > 0 && heads % p.key.heads == 0 && p.query.heads % heads == 0, "d_key's heads");
    require(on_gpu_ || heads == p.key.heads, "d_key's heads");
    if (!failed()) g.heads_per_d_key = Divisor(p.query.heads / heads);
    g.d_key = placed_result(1, key_like, type);
    g.d_value = placed_result(2, value_like, type);
    require(!p.scores.program || p.scores.program->outputs.derivative >= 0, "the derivative");
    g.only_measures = p.scores.program && p.scores.program->outputs.only_measures;
    g.has_delta = attributes_.has_delta;
  }

  // Decodes what all passes share, and the shapes that the outputs must have.
  bool read_problem(Problem& p) {
    require(attributes_.num_sums >= 0 && attributes_.num_tables <= count(attributes_.operands),
            "the program's tables");
    p.batch = begin(first_optional_operand_ + count(attributes_.operands),
                    first_optional_result_ + attributes_.num_sums);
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
    p.value.width = attributes_.value_width;
    require(p.value.width > 0 && p.value.width <= p.value.pitch, "the values' width");
    p.out = p.query.with_width(p.value.width);
    p.row_max = p.log_sum = p.query.with_width(1);

    p.edges = &edges_;
    p.scale = attributes_.scale;
    p.allow_tf32 = attributes_.allow_tf32;
    p.reproducible = attributes_.reproducible;
    p.value_is_key = attributes_.value_is_key;
    require_few_block_rows(p);
    return !failed();
  }

  void require_few_block_rows(const Problem& p) {
    const int64_t block_rows = ceil_div(std::max(p.query.places(), p.key.places()), kTile);
    require(int64_t{p.batch} * p.query.heads <= INT_MAX / 4 / block_rows,
            "more than 2^29 block rows");
  }

  // An address table has two rows: the tokens that operands are read from, and those that results
  // are written to.
  void read_addresses(Problem& p) {
    const auto read = [&](std::string_view name, Box box, std::initializer_list<Tensor*> tensors) {
      const Table t = optional(name, ffi::S32, p, /*rows=*/2);
      if (!t) return;
      require(t.batch.identity || t.batch.count == 1, "the addresses' batch axes");
      require(!attributes_.is_causal, "is_causal with addresses");
      for (Tensor* tensor : tensors) {
        require(box.rows == 0 || fits(box, *tensor), "the addresses' box");
        tensor->box = box;
        tensor->addresses = static_cast<const int32_t*>(t.data), tensor->num_addresses = t.columns;
        tensor->address_stride = t.batch.count == 1 ? 0 : t.size() / t.batch.count;
      }
    };
    const AttentionAttributes& a = attributes_;
    read("query_addresses",
         {a.query_rows, a.query_columns, a.query_row_stride, a.query_column_stride},
         {&p.query, &p.out, &p.log_sum, &p.row_max});
    read("key_addresses", {a.key_rows, a.key_columns, a.key_row_stride, a.key_column_stride},
         {&p.key, &p.value});
    require_few_block_rows(p);
    p.accumulates = accumulates_ = find(attributes_.operands, "earlier") >= 0;
  }

  // A box has at most a warp's 32 places, and TMA numbers the tokens of all examples in 31 bits.
  static bool fits(Box box, const Tensor& tensor) {
    const int64_t extent =
        int64_t{box.rows} * box.row_stride + int64_t{box.columns} * box.column_stride;
    return std::min({box.rows, box.columns, box.row_stride, box.column_stride}) > 0 &&
           32 % (int64_t{box.rows} * box.columns) == 0 &&
           extent + int64_t{tensor.batch.count} * tensor.tokens < INT_MAX;
  }

  // With addresses, a result may have extra tokens. Where a long block row is split, the copies of
  // its tokens write there, so that they do not race.
  Tensor placed_result(size_t index, Tensor like, ffi::DataType type) {
    if (like.addresses) like.tokens = size(result(index), 0), like.addresses += like.num_addresses;
    like.accumulates = accumulates_;
    operands_read_ += accumulates_;
    return full_result(index, like, type);
  }

  static int count(std::string_view names) { return std::count(names.begin(), names.end(), ' '); }

  ffi::DataType lse_type() const { return data_type_ == ffi::F64 ? ffi::F64 : ffi::F32; }

  static int find(std::string_view names, std::string_view name) {
    for (int index = 0; !names.empty(); ++index, names.remove_prefix(names.find(' ') + 1)) {
      if (names.find(' ') == names.npos) break;
      if (names.substr(0, names.find(' ')) == name) return index;
    }
    return -1;
  }

  // The named operand, of at least `rows` by `columns`, or an empty table if the call lacks it.
  Table optional(std::string_view name, ffi::DataType type, const Problem& p, int rows = 1,
                 int columns = 1) {
    const int index = find(attributes_.operands, name);
    if (index < 0) return {};
    ++operands_read_;
    const Table t = table(operand(first_optional_operand_ + index), type, p.query.heads);
    require(t.rows >= rows && t.columns >= columns, "an optional operand's shape");
    return t;
  }

  // One word for each place, padded to whole tiles.
  Table by_token(std::string_view name, const Problem& p, const Tensor& of, int rows = 1) {
    const Table t = optional(name, ffi::S32, p, rows, ceil_div(of.places(), kTile) * kTile);
    require(t.columns % kTile == 0, "an array by token");
    return t;
  }

  static std::string sided(const std::string& name, Axis own) {
    return own == Axis::kKey ? name + "_by_key" : name;
  }

  static Masking::Side& side(Problem& p, Axis own) {
    return own == Axis::kKey ? p.masking.by_key : p.masking.by_query;
  }

  void read_masking(Problem& p) {
    Masking& masking = p.masking;
    masking.is_causal = attributes_.is_causal;
    masking.key_mask =
        optional("key_mask", ffi::U32, p, 1, ceil_div(p.key.places(), kTile) * kWordsPerRow);
    masking.ranges = by_token("ranges", p, p.query, 2);
    masking.key_positions = by_token("key_positions", p, p.key);
    masking.query_ids = by_token("query_ids", p, p.query);
    masking.key_ids = by_token("key_ids", p, p.key);
    masking.num_matrices = std::clamp(attributes_.num_matrices, 0, Masking::kMaxMatrices);
    require(!masking.query_ids == !masking.key_ids, "the segment ids");
    masking.quarter_bits = static_cast<uint32_t*>(
        optional("quarters", ffi::U32, p, kWhole, kTile * kWordsPerRow).data);
  }

  void read_matrices(Problem& p, Axis own) {
    for (int i = 0; i < p.masking.num_matrices; ++i) {
      const auto shift_of = [&](Axis axis) -> int {
        return attributes_.shifts >> (16 * i + 8 * (axis == Axis::kKey)) & 31;
      };
      const Table words = optional(sided("matrix" + std::to_string(i), own), ffi::U32, p);
      side(p, own).matrices[i] = {words, shift_of(own), shift_of(opposite(own))};
      require(bool{words}, "a missing bit matrix");
    }
  }

  void read_program(Problem& p) {
    const auto add = [&](const Buffer& buffer, bool is_sum) {
      program_.add_table(table(buffer, buffer.element_type(), p.query.heads), buffer.element_type(),
                         is_sum);
    };
    for (int i = 0; i < attributes_.num_tables; ++i, ++operands_read_)
      add(operand(first_optional_operand_ + i), /*is_sum=*/false);
    for (int i = 0; i < attributes_.num_sums; ++i)
      add(result(first_optional_result_ + i), /*is_sum=*/true);
    if (!failed()) require(program_.read(attributes_.program, p), "the score program");
    sums_ = program_.sums();
  }

  void read_scores(Problem& p) {
    Scores& s = p.scores;
    s.scale = optional("scale", lse_type(), p);
    s.offsets = optional("offsets", ffi::S32, p);
    s.sinks = optional("sinks", lse_type(), p);
    s.boost = 1 / (1 - attributes_.dropout_rate);
    s.keys_fall = attributes_.keys_fall;
    require(s.program || (!s.scale && s.boost == 1), "a scale or dropout with no program");
  }

  void read_lists(TileLists& l, size_t first, Problem& p, Axis own) {
    const Buffer runs = operand(first + 2);
    const int64_t matrices = read_leading_axes(l, operand(first), p.query.heads);
    l.num_block_rows = ceil_div((own == Axis::kQuery ? p.query : p.key).places(), kTile);
    l.num_runs = size(runs, 1);
    l.order = words<int32_t>(operand(first), matrices, l.num_block_rows);
    l.offsets = words<int32_t>(operand(first + 1), matrices, l.num_block_rows + 1);
    l.runs = words<Run>(runs, matrices, l.num_runs);
    l.bits = table(operand(first + 3), ffi::U32, p.query.heads);
    require(l.bits.columns == kTile * kWordsPerRow, "the plan's bit masks");
    const Table& codes = side(p, own).codes = optional(sided("codes", own), ffi::U8, p);
    require(codes.columns % 32 == 0 && bool{codes} == p.masking.any_arrays(), "the tile codes");
  }

  void read_lists(RowLists& l, size_t first, const Problem& p, Axis own) {
    const Geometry geometry{attributes_.plan_rows, p.key.tokens, attributes_.block_queries,
                            attributes_.block_keys};
    require(p.scores.offsets || geometry.queries == p.query.tokens, "the pattern's rows");
    l = row_lists(first, own, geometry, p.query.heads);
  }

  AttentionAttributes attributes_;
  ProgramReader program_;
  Edges edges_{};
  std::vector<ProgramReader::Sum> sums_;
  size_t first_optional_operand_ = 0, first_optional_result_ = 0;
  int operands_read_ = 0;  // counts only the optional ones
  bool on_gpu_ = false, on_gpu_tiles_ = false, accumulates_ = false;
  ffi::DataType data_type_{};
};

}  // namespace jsa

// In the struct's order: XLA fills it by position.
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jsa::AttentionAttributes, JSA_MEMBER(AttentionAttributes, scale),
    JSA_MEMBER(AttentionAttributes, dropout_rate), JSA_MEMBER(AttentionAttributes, is_causal),
    JSA_MEMBER(AttentionAttributes, allow_tf32), JSA_MEMBER(AttentionAttributes, reproducible),
    JSA_MEMBER(AttentionAttributes, keys_fall), JSA_MEMBER(AttentionAttributes, gathers_queries),
    JSA_MEMBER(AttentionAttributes, value_is_key), JSA_MEMBER(AttentionAttributes, has_delta),
    JSA_MEMBER(AttentionAttributes, program), JSA_MEMBER(AttentionAttributes, plan_rows),
    JSA_MEMBER(AttentionAttributes, block_queries), JSA_MEMBER(AttentionAttributes, block_keys),
    JSA_MEMBER(AttentionAttributes, query_rows), JSA_MEMBER(AttentionAttributes, query_columns),
    JSA_MEMBER(AttentionAttributes, query_row_stride),
    JSA_MEMBER(AttentionAttributes, query_column_stride), JSA_MEMBER(AttentionAttributes, key_rows),
    JSA_MEMBER(AttentionAttributes, key_columns), JSA_MEMBER(AttentionAttributes, key_row_stride),
    JSA_MEMBER(AttentionAttributes, key_column_stride),
    JSA_MEMBER(AttentionAttributes, num_matrices), JSA_MEMBER(AttentionAttributes, value_width),
    JSA_MEMBER(AttentionAttributes, shifts), JSA_MEMBER(AttentionAttributes, operands),
    JSA_MEMBER(AttentionAttributes, num_tables), JSA_MEMBER(AttentionAttributes, num_sums),
    JSA_MEMBER(AttentionAttributes, edge_key_result),
    JSA_MEMBER(AttentionAttributes, edge_value_result), JSA_MEMBER(AttentionAttributes, forms),
    JSA_MEMBER(AttentionAttributes, kernels), JSA_MEMBER(AttentionAttributes, key_kernels),
    JSA_MEMBER(AttentionAttributes, hopper_kernels),
    JSA_MEMBER(AttentionAttributes, hopper_key_kernels), JSA_MEMBER(AttentionAttributes, head_size),
    JSA_MEMBER(AttentionAttributes, hopper_head_size), JSA_MEMBER(AttentionAttributes, to_compile),
    JSA_MEMBER(AttentionAttributes, hopper_to_compile),
    JSA_MEMBER(AttentionAttributes, splits_keys), JSA_MEMBER(AttentionAttributes, query_chunks),
    JSA_MEMBER(AttentionAttributes, key_chunks), JSA_MEMBER(AttentionAttributes, heavy_queries),
    JSA_MEMBER(AttentionAttributes, heavy_keys));

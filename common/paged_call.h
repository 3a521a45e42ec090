// Decodes the call of jax_sparse_attn/_backends/compiled/paged_call.py.
#pragma once

#include <numeric>

#include "common/paged.h"
#include "common/program_reader.h"
#include "common/xla_buffers.h"

namespace jsa {

struct PagedAttributes {
  int32_t page_size, value_width, item_height, entry_width, listed_keys, num_tables;
  int32_t head_size, hopper_head_size;
  double scale;
  bool is_causal, allow_tf32, value_is_key;
  std::string_view program, kernels, hopper_kernels, to_compile, hopper_to_compile, forms;
};

class PagedCall : public CallBuffers {
 public:
  using CallBuffers::CallBuffers;

  // The program lasts as long as this object.
  ffi::Error decode(PagedParams& p, const PagedAttributes& given, bool on_gpu = false) {
    const size_t first_table = given.entry_width ? 10 : 12;
    require(given.num_tables >= 0 && given.page_size > 0 && given.entry_width >= 0 &&
                given.item_height > 0 && given.item_height <= kTile,
            "an attribute");
    p.batch = begin(first_table + given.num_tables, 3 + on_gpu);
    if (failed()) return error();
    type_ = operand(0).element_type(), real_ = type_ == ffi::F64 ? ffi::F64 : ffi::F32;
    p.dtype = dtype(type_);
    p.query = tensor(operand(0), type_);
    read_pages(p.key, p.key_pages, 1), read_pages(p.value, p.value_pages, 2);
    if (failed()) return error();
    require(p.query.heads % p.key.heads == 0 && p.query.width == p.key.width &&
                p.value.heads == p.key.heads && p.value.tokens == p.key.tokens &&
                given.value_width > 0 && given.value_width <= p.value.pitch,
            "the shapes of the query and the pages");
    if (failed()) return error();
    const int heads = p.query.heads;
    p.group = Divisor(heads / p.key.heads), p.page_size = Divisor(given.page_size);
    p.value.width = given.value_width, p.item_height = given.item_height;
    p.out = full_result(0, p.query.with_width(p.value.width), type_);
    p.log_sum = full_result(1, p.query.with_width(1), real_);
    p.row_max = full_result(2, p.log_sum, real_);

    p.scores.scale = table(operand(5), real_, heads),
    p.scores.sinks = table(operand(6), real_, heads);
    p.scale = given.scale, p.scores.boost = 1, p.masking.is_causal = given.is_causal;
    p.allow_tf32 = given.allow_tf32, p.value_is_key = given.value_is_key;
    p.page_table = table(operand(7), ffi::S32, heads), p.items = table(operand(8), ffi::S32, heads);
    require(p.items.columns * sizeof(int32_t) == sizeof(WorkItem) &&
                int64_t{p.page_table.columns} * given.page_size <= INT_MAX - 2 * kTile,
            "the work items or the page table");
    read_pattern(p, given);
    for (int i = 0; i < given.num_tables; ++i) {
      const Buffer buffer = operand(first_table + i);
      program_.add_table(table(buffer, buffer.element_type(), heads), buffer.element_type(),
                         /*is_sum=*/false);
    }
    if (!failed()) require(program_.read(given.program, p), "the score program");
    return error();
  }

 private:
  void read_pages(Tensor& slots, PagedParams::Pages& pages, size_t index) {
    const ffi::DataType type = operand(index).element_type();
    pages.type = type == ffi::S8         ? PageType::kInt8
                 : type == ffi::F8E4M3FN ? PageType::kFloat8
                                         : PageType::kAsQuery;
    slots = tensor(operand(index), pages.type == PageType::kAsQuery ? type_ : type);
    pages.scales = tensor(operand(index + 2), real_);
    if (failed() ||
        !require(slots.tokens % pages.scales.tokens == 0 && slots.heads % pages.scales.heads == 0,
                 "the pages' scales"))
      return;
    pages.slots_per_scale = Divisor(slots.tokens / pages.scales.tokens);
    pages.heads_per_scale = Divisor(slots.heads / pages.scales.heads);
  }

  void read_pattern(PagedParams& p, const PagedAttributes& given) {
    const int heads = p.query.heads;
    p.entry_width = given.entry_width, p.listed_keys = given.listed_keys;
    const Table first = (p.entry_width ? p.lists : p.offsets) = table(operand(9), ffi::S32, heads);
    p.heads_together = std::gcd(p.group.value(), first.group.value());
    require(int64_t{p.lists.columns} * p.entry_width <= INT_MAX - 2 * kTile, "the lists' length");
    if (p.entry_width) return;
    p.runs = table(operand(10), ffi::S32, heads), p.bits = table(operand(11), ffi::U32, heads);
    require(
        p.runs.columns * sizeof(int32_t) == sizeof(Run) && p.bits.columns == kTile * kWordsPerRow,
        "the plan's arrays");
  }

  ProgramReader program_;
  ffi::DataType type_{}, real_{};
};

}  // namespace jsa

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jsa::PagedAttributes, JSA_MEMBER(PagedAttributes, page_size),
    JSA_MEMBER(PagedAttributes, value_width), JSA_MEMBER(PagedAttributes, item_height),
    JSA_MEMBER(PagedAttributes, entry_width), JSA_MEMBER(PagedAttributes, listed_keys),
    JSA_MEMBER(PagedAttributes, num_tables), JSA_MEMBER(PagedAttributes, head_size),
    JSA_MEMBER(PagedAttributes, hopper_head_size), JSA_MEMBER(PagedAttributes, scale),
    JSA_MEMBER(PagedAttributes, is_causal), JSA_MEMBER(PagedAttributes, allow_tf32),
    JSA_MEMBER(PagedAttributes, value_is_key), JSA_MEMBER(PagedAttributes, program),
    JSA_MEMBER(PagedAttributes, kernels), JSA_MEMBER(PagedAttributes, hopper_kernels),
    JSA_MEMBER(PagedAttributes, to_compile), JSA_MEMBER(PagedAttributes, hopper_to_compile),
    JSA_MEMBER(PagedAttributes, forms));

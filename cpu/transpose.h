// Lists by key from lists by query, by a stable counting sort. A task is one matrix.
#pragma once

#include "common/row_walk.h"
#include "cpu/kernels.h"

namespace jsa::cpu {

inline void transpose_matrix(const TransposeParams& p, int64_t matrix, void* scratch) {
  const RowWalk<false> walk(p.lists, matrix);
  const int entries = p.lists.num_entries;
  int32_t* const offsets = p.offsets + matrix * (p.num_block_rows + 1);
  int32_t* const next = static_cast<int32_t*>(scratch);  // for each new block row, and for padding

  for (int block_row = 0; block_row <= p.num_block_rows; ++block_row) next[block_row] = 0;
  for (int entry = 0; entry < entries; ++entry) ++next[walk.block_column(entry, p.num_block_rows)];
  for (int block_row = 0, start = 0; block_row <= p.num_block_rows; ++block_row) {
    offsets[block_row] = start;
    start += next[block_row];
    next[block_row] = offsets[block_row];
  }
  for (int entry = 0, block_row = 0; entry < entries; ++entry) {
    while (block_row + 1 < p.lists.num_block_rows && walk.offset(block_row + 1) <= entry)
      ++block_row;
    const int new_block_row = walk.block_column(entry, p.num_block_rows);
    const int64_t target = matrix * entries + next[new_block_row]++;
    p.indices[target] = new_block_row == p.num_block_rows ? -1 : block_row;
    p.places[target] = walk.place_of(entry);
  }
}

inline Tasks<TransposeParams> transposition(const TransposeParams& p) {
  return {p.matrices, (p.num_block_rows + size_t{1}) * sizeof(int32_t), transpose_matrix};
}

}  // namespace jsa::cpu

// Lists by key from lists by query, by a stable counting sort. A task is one matrix.
#pragma once

#include "common/row_walk.h"
#include "cpu/kernels.h"

namespace jsa::cpu {

inline void transpose_matrix(const TransposeParams& p, int64_t matrix, void* scratch) {
  const RowWalk<false> walk(p.lists, matrix);
  const int entries = p.lists.num_entries;
  int32_t* const offsets = p.offsets + matrix * (p.num_lines + 1);
  int32_t* const next = static_cast<int32_t*>(scratch);  // for each new line, and for padding

  for (int line = 0; line <= p.num_lines; ++line) next[line] = 0;
  for (int entry = 0; entry < entries; ++entry) ++next[walk.other_line(entry, p.num_lines)];
  for (int line = 0, start = 0; line <= p.num_lines; ++line) {
    offsets[line] = start;
    start += next[line];
    next[line] = offsets[line];
  }
  for (int entry = 0, line = 0; entry < entries; ++entry) {
    while (line + 1 < p.lists.num_lines && walk.offset(line + 1) <= entry) ++line;
    const int new_line = walk.other_line(entry, p.num_lines);
    const int64_t target = matrix * entries + next[new_line]++;
    p.indices[target] = new_line == p.num_lines ? -1 : line;
    p.places[target] = walk.place_of(entry);
  }
}

inline Tasks<TransposeParams> transposition(const TransposeParams& p) {
  return {p.matrices, (p.num_lines + size_t{1}) * sizeof(int32_t), transpose_matrix};
}

}  // namespace jsa::cpu

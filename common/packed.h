// The product of vectors with a packed matrix; jax_sparse_attn/_plans/bitmap.py has the layout.
#pragma once

#include "common/params.h"

namespace jsa {

// A row has an offset into the nonzeros for each kChunk columns, and a word for each kWordBits.
constexpr int kChunk = 256, kWordBits = 64;

enum class Stored { kBFloat16, kFloat16, kFloat32, kInt8 };

struct NonzeroRange {
  int begin, end;
};

// One matrix of a batch.
struct PackedMatrix {
  const uint64_t* bitmap;
  const int32_t* offsets;
  int64_t first_nonzero;  // this matrix's start in the nonzeros of the whole batch
  int words, chunks, capacity;

  JSA_INLINE const uint64_t* row(int index) const { return bitmap + int64_t{index} * words; }

  JSA_INLINE NonzeroRange stored_range(int row, int chunk) const {
    const int32_t* const pair = offsets + int64_t{row} * chunks + chunk;
    return {pair[0], pair[1]};
  }

  // Clamped so that corrupt offsets cannot make a kernel leave its buffers.
  JSA_INLINE NonzeroRange clamped(NonzeroRange range) const {
    const int begin = lesser(greater(range.begin, 0), capacity);
    return {begin, begin + lesser(lesser(greater(range.end, begin), capacity) - begin, kChunk)};
  }
};

// The result has the dtype of x, or float32 for int8 nonzeros.
struct PackedParams {
  DType dtype;
  Stored stored;
  int batch, vectors, rows, columns;
  Broadcast x_batch, bitmap_batch, nonzeros_batch;
  const void *x, *nonzeros;
  void* result;
  PackedMatrix first;

  JSA_INLINE PackedMatrix matrix(int index) const {
    PackedMatrix m = first;
    m.bitmap += int64_t{bitmap_batch(index)} * rows * m.words;
    m.offsets += bitmap_batch(index) * (int64_t{rows} * m.chunks + 1);
    m.first_nonzero = int64_t{nonzeros_batch(index)} * m.capacity;
    return m;
  }

  JSA_INLINE int64_t all_nonzeros() const { return int64_t{nonzeros_batch.count} * first.capacity; }

  template <typename T>
  JSA_INLINE const T* vector(int index, int number) const {
    return static_cast<const T*>(x) + (int64_t{x_batch(index)} * vectors + number) * columns;
  }

  template <typename T>
  JSA_INLINE T* result_row(int index, int number) const {
    return static_cast<T*>(result) + (int64_t{index} * vectors + number) * rows;
  }
};

}  // namespace jsa

// The packed product for a few vectors: rows are expanded in registers, and meet x as dot products.
#pragma once

#include "cpu/kernels.h"
#include "cpu/packed/expand.h"

namespace jsa::cpu::JSA_ISA {

// T is x's type, and V the nonzeros'.
template <typename T, typename V, typename Result, typename Form>
class DotProducts {
  using Factor = typename Form::Factor;
  static constexpr int kRowsPerTask = 96, kPrefetchBytes = 1024;

 public:
  // With more vectors, too few rows fit the registers to share each load of x.
  static constexpr int kMostVectors = kVectorRegisters / 8 + 2;

  static Tasks<PackedParams> tasks(const PackedParams& p) {
    const auto run = [](const PackedParams& p, int64_t task, void* scratch) {
      const int blocks = ceil_div(p.rows, kRowsPerTask);
      DotProducts(p, task / blocks, task % blocks * kRowsPerTask, static_cast<Factor*>(scratch))
          .run();
    };
    return {int64_t{p.batch} * ceil_div(p.rows, kRowsPerTask),
            sizeof(Factor) * (p.vectors + 1) * kWordBits * p.first.words, run};
  }

 private:
  DotProducts(const PackedParams& p, int batch, int first_row, Factor* factors)
      : p_(p),
        matrix_(p.matrix(batch)),
        batch_(batch),
        first_row_(first_row),
        rows_(lesser(kRowsPerTask, p.rows - first_row)),
        factors_(factors) {}

  // An odd number of vectors repeats its last.
  template <int kVectors = 1>
  void run() {
    if constexpr (kVectors < kMostVectors) {
      if (p_.vectors > kVectors) return run<kVectors / 2 * 2 + 2>();
    }
    multiply<kVectors>();
  }

  // Rows that run together lie far apart, so that each reads one long stream.
  template <int kVectors>
  void multiply() {
    constexpr int kRows = lesser(4, (kVectorRegisters - 1) / (kVectors + 1));
    lay_out<kVectors>();
    const int apart = ceil_div(rows_, kRows);
    for (int first = 0; first < apart; ++first) {
      int rows[kRows];
      for (int r = 0; r < kRows; ++r) rows[r] = first_row_ + lesser(first + r * apart, rows_ - 1);
      Vector<float> sums[kRows][kVectors] = {};
      add_rows(sums, rows);
      for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < p_.vectors; ++v) {
          float sum = 0;
          for (int lane = 0; lane < kLanes<float>; ++lane) sum += sums[r][v][lane];
          p_.result_row<Result>(batch_, v)[rows[r]] = Result::round(sum);
        }
      }
    }
  }

  // Lays x out word by word of the bitmap, and within a word vector by vector.
  template <int kVectors>
  void lay_out() {
    Factor* target = factors_;
    for (int first = 0; first < p_.columns; first += kWordBits) {
      const int count = lesser(kWordBits, p_.columns - first);
      for (int v = 0; v < kVectors; ++v, target += kWordBits) {
        const T* const x = p_.vector<T>(batch_, lesser(v, p_.vectors - 1)) + first;
        for (int i = 0; i < count; ++i) target[i] = Form::factor(x[i]);
        for (int i = count; i < kWordBits; ++i) target[i] = {};
      }
    }
  }

  template <int kRows, int kVectors>
  __attribute__((noinline)) void add_rows(Vector<float> (&totals)[kRows][kVectors],
                                          const int (&rows)[kRows]) const {
    Vector<float> sums[kRows][kVectors] = {};
    ChunkReader<V> readers[kRows];
    const uint64_t* bitmaps[kRows];
    for (int r = 0; r < kRows; ++r) bitmaps[r] = matrix_.row(rows[r]);
    const Factor* x = factors_;
    for (int chunk = 0; chunk < matrix_.chunks; ++chunk) {
      const V* sources[kRows];
      JSA_UNROLL
      for (int r = 0; r < kRows; ++r) sources[r] = readers[r].nonzeros(p_, matrix_, rows[r], chunk);
      const int first = chunk * (kChunk / kWordBits);
      const int end = lesser(first + kChunk / kWordBits, matrix_.words);
      for (int word = first; word < end; ++word, x += kVectors * kWordBits) {
        uint64_t bits[kRows];
        JSA_UNROLL
        for (int r = 0; r < kRows; ++r) {
          bits[r] = bitmaps[r][word];
          // A word's nonzeros fill about this many cache lines when half are zero.
          for (size_t line = 0; line < (sizeof(V) + 1) / 2; ++line)
            __builtin_prefetch(reinterpret_cast<const char*>(sources[r]) + kPrefetchBytes +
                               64 * line);
        }
#ifdef __AVX2__  // Unrolled, the scalar expansion takes half a minute to compile.
        JSA_UNROLL
#endif
        for (int column = 0; column < kWordBits; column += kColumnsPerVector<Form>) {
          Words32 weights[kRows];
          JSA_UNROLL
          for (int r = 0; r < kRows; ++r) weights[r] = Form::expand(bits[r] >> column, sources[r]);
          JSA_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Words32 factors = words_at(x + v * kWordBits + column);
            JSA_UNROLL
            for (int r = 0; r < kRows; ++r) Form::add_product(sums[r][v], weights[r], factors);
          }
          // Without this barrier, GCC starts the later steps' loads first, and runs out of
          // registers.
          asm volatile("" ::: "memory");
        }
      }
    }
    JSA_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      totals[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
  }

  const PackedParams& p_;
  const PackedMatrix matrix_;
  const int batch_, first_row_, rows_;
  Factor* const factors_;
};

}  // namespace jsa::cpu::JSA_ISA

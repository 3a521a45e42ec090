// The packed product. Compiled once for each instruction set, which JSA_ISA names.
#include "cpu/expand.h"
#include "cpu/kernels.h"

namespace jsa::cpu::JSA_ISA {
namespace {

constexpr int kRowsPerTask = 96;
constexpr int kMostVectors = 4;

template <typename T, typename V, typename Result>
class Product {
  using E = Expander<T, V>;
  using Factor = typename E::Factor;

 public:
  static Tasks<PackedParams> tasks(const PackedParams& p) {
    const auto run = [](const PackedParams& p, int64_t task, void* scratch) {
      const int blocks = ceil_div(p.rows, kRowsPerTask);
      Product(p, task / blocks, task % blocks * kRowsPerTask, static_cast<Factor*>(scratch)).run();
    };
    return {int64_t{p.batch} * ceil_div(p.rows, kRowsPerTask),
            sizeof(Factor) * kMostVectors * kWordBits * p.first.words, run};
  }

 private:
  Product(const PackedParams& p, int batch, int first_row, Factor* factors)
      : p_(p),
        matrix_(p.matrix(batch)),
        batch_(batch),
        first_row_(first_row),
        rows_(lesser(kRowsPerTask, p.rows - first_row)),
        factors_(factors) {}

  void run() {
    for (int first = 0; first < p_.vectors; first += kMostVectors) {
      switch (lesser(p_.vectors - first, kMostVectors)) {
        case 1:
          multiply<1>(first);
          break;
        case 2:
          multiply<2>(first);
          break;
        case 3:
          multiply<3>(first);
          break;
        default:
          multiply<4>(first);
      }
    }
  }

  // Rows that run together lie far apart, so that each reads one long stream.
  template <int kVectors>
  void multiply(int first_vector) {
    constexpr int kRows = lesser(4, (kVectorRegisters - 4) / kVectors);
    lay_out<kVectors>(first_vector);
    const int apart = ceil_div(rows_, kRows);
    for (int first = 0; first < apart; ++first) {
      int rows[kRows];
      for (int r = 0; r < kRows; ++r) rows[r] = first_row_ + lesser(first + r * apart, rows_ - 1);
      Vector<float> sums[kRows][kVectors] = {};
      add_rows(sums, rows);
      for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < kVectors; ++v) {
          float sum = 0;
          for (int lane = 0; lane < kLanes<float>; ++lane) sum += sums[r][v][lane];
          p_.result_row<Result>(batch_, first_vector + v)[rows[r]] = Result::round(sum);
        }
      }
    }
  }

  // Word by word, and within that vector by vector.
  template <int kVectors>
  void lay_out(int first_vector) {
    Factor* target = factors_;
    for (int first = 0; first < p_.columns; first += kWordBits) {
      const int count = lesser(kWordBits, p_.columns - first);
      for (int v = 0; v < kVectors; ++v, target += kWordBits) {
        const T* const x = p_.vector<T>(batch_, first_vector + v) + first;
        for (int i = 0; i < count; ++i) target[i] = E::factor(x[i]);
        for (int i = count; i < kWordBits; ++i) target[i] = {};
      }
    }
  }

  template <int kRows, int kVectors>
  __attribute__((noinline)) void add_rows(Vector<float> (&totals)[kRows][kVectors],
                                          const int (&rows)[kRows]) const {
    Vector<float> sums[kRows][kVectors] = {};
    Spare spares[kRows];
    const uint64_t* bitmaps[kRows];
    for (int r = 0; r < kRows; ++r) bitmaps[r] = matrix_.row(rows[r]);
    const Factor* x = factors_;
    for (int chunk = 0; chunk < matrix_.chunks; ++chunk) {
      const V* sources[kRows];
      JSA_UNROLL
      for (int r = 0; r < kRows; ++r) sources[r] = nonzeros(rows[r], chunk, spares[r]);
      const int first = chunk * (kChunk / kWordBits);
      const int end = lesser(first + kChunk / kWordBits, matrix_.words);
      for (int word = first; word < end; ++word, x += kVectors * kWordBits) {
        uint64_t bits[kRows];
        JSA_UNROLL
        for (int r = 0; r < kRows; ++r) {
          bits[r] = bitmaps[r][word];
          __builtin_prefetch(reinterpret_cast<const char*>(sources[r]) + kPrefetchBytes);
        }
        JSA_UNROLL
        for (int column = 0; column < kWordBits; column += E::kColumns) {
          JSA_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const auto weights = E::next(bits[r] >> column, sources[r]);
            JSA_UNROLL
            for (int v = 0; v < kVectors; ++v)
              E::add(sums[r][v], weights, x + v * kWordBits + column);
          }
          // Or GCC starts the later steps' loads first, and runs out of registers.
          asm volatile("" ::: "memory");
        }
      }
    }
    JSA_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      totals[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
  }

  static constexpr int kPrefetchBytes = 1024;
  static constexpr int kReach = kChunk + kOverreadBytes / sizeof(V);
  using Spare = V[kReach];

  // Near the buffer's end they are copied, so that all that may be read is there.
  JSA_INLINE const V* nonzeros(int row, int chunk, Spare& spare) const {
    const int64_t first =
        matrix_.first_nonzero + matrix_.clamped(matrix_.stored_range(row, chunk)).begin;
    const V* const source = static_cast<const V*>(p_.nonzeros) + first;
    const int64_t left = p_.all_nonzeros() - first;
    if (__builtin_expect(left >= kReach, true)) return source;
    for (int i = 0; i < kReach; ++i) spare[i] = i < left ? source[i] : V{};
    return spare;
  }

  const PackedParams& p_;
  const PackedMatrix matrix_;
  const int batch_, first_row_, rows_;
  Factor* const factors_;
};

template <typename T>
Tasks<PackedParams> tasks_for_half(const PackedParams& p) {
  return p.stored == Stored::kInt8 ? Product<T, Int8, Native<float>>::tasks(p)
                                   : Product<T, T, T>::tasks(p);
}

}  // namespace

Tasks<PackedParams> packed_product(const PackedParams& p) {
  using Float = Native<float>;
  if (p.dtype == DType::kBFloat16) return tasks_for_half<BFloat16>(p);
  if (p.dtype == DType::kFloat16) return tasks_for_half<Float16>(p);
  switch (p.stored) {
    case Stored::kBFloat16:
      return Product<Float, BFloat16, Float>::tasks(p);
    case Stored::kFloat16:
      return Product<Float, Float16, Float>::tasks(p);
    case Stored::kFloat32:
      return Product<Float, Float, Float>::tasks(p);
    default:
      return Product<Float, Int8, Float>::tasks(p);
  }
}

}  // namespace jsa::cpu::JSA_ISA

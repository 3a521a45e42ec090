// The packed product for many vectors. A block of rows is expanded once for all of them, a slab of
// columns at a time, and a Multiplier takes its dense product with x.
#pragma once

#include "cpu/arena.h"
#include "cpu/packed/expand.h"

namespace jsa::cpu::JSA_ISA {

// A row of a slab takes this many more words, which spreads a column over the cache's sets.
constexpr int kSlabPadding = 16;

// Brings a stretch of memory to L2 in even steps, so that reading it overlaps with arithmetic.
class Prefetcher {
 public:
  Prefetcher(const void* start, int64_t bytes, int64_t steps)
      : at_(reinterpret_cast<uintptr_t>(start)),
        stride_(lesser<int64_t>(ceil_div(bytes, steps), 64)) {}

  JSA_INLINE void step() {
    __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, 2);
    at_ += stride_;
  }

 private:
  uintptr_t at_, stride_;
};

// T is x's type, and V the nonzeros'. A Multiplier has:
//   Form, kRows, kSlabWords: how it takes a block, the block's height, and a slab's 32-bit words;
//   kPrefetchesRows: whether L1 prefetches a later row of the slab, or each row's next slab;
//   kGroup, kMostVectors: it takes a slab of x as [group, word, vector], for up to so many vectors;
//   add(expand, x, words, is_first, ahead): adds a slab's product to its sums, or starts them;
//   finish(): its sums, as [vector, row].
template <typename T, typename V, typename Result, typename Multiplier>
class BlockProducts {
  using Form = typename Multiplier::Form;
  using Factor = typename Form::Factor;
  static constexpr int kRows = Multiplier::kRows, kGroup = Multiplier::kGroup;
  static constexpr int kPerWord = kColumnsPerWord<Form>, kSlab = Multiplier::kSlabWords * kPerWord;

 public:
  static Tasks<PackedParams> tasks(const PackedParams& p, int threads) {
    // A task's first block is read with no arithmetic to hide behind, so tasks are long, unless
    // that leaves too few of them.
    const int64_t blocks = int64_t{p.batch} * passes(p) * ceil_div(p.rows, kRows);
    if (blocks >= int64_t{64} * threads) return tasks_of<8>(p);
    return blocks >= int64_t{12} * threads ? tasks_of<3>(p) : tasks_of<1>(p);
  }

 private:
  // Each pass over the matrix serves an equal number of the vectors.
  static int passes(const PackedParams& p) { return ceil_div(p.vectors, Multiplier::kMostVectors); }
  static int vectors_in_pass(const PackedParams& p) {
    return ceil_div(ceil_div(p.vectors, passes(p)), kGroup) * kGroup;
  }

  template <int kBlocks>
  static Tasks<PackedParams> tasks_of(const PackedParams& p) {
    const auto run = [](const PackedParams& p, int64_t task, void* scratch) {
      const int stretches = ceil_div(p.rows, kBlocks * kRows);
      const int first_row = task % stretches * kBlocks * kRows;
      Arena arena(scratch);
      BlockProducts(p, arena, task / stretches)
          .run(first_row, first_row + lesser(kBlocks * kRows, p.rows - first_row));
    };
    Arena arena;
    BlockProducts{p, arena, 0};
    return {int64_t{p.batch} * passes(p) * ceil_div(p.rows, kBlocks * kRows), arena.used(), run};
  }

  BlockProducts(const PackedParams& p, Arena& arena, int64_t pass)
      : p_(p),
        pass_(pass),
        batch_(pass / passes(p)),
        room_(vectors_in_pass(p)),
        first_vector_(pass % passes(p) * room_),
        vectors_(lesser(room_, p.vectors - first_vector_)),
        columns_(int64_t{p.first.words} * kWordBits),
        matrix_(p.matrix(batch_)),
        passes_laid_out_(arena.take<int64_t>(1)),
        x_(arena.take<Factor>(columns_ * room_)),
        multiplier_(arena, room_, vectors_) {}

  void run(int first_row, int end_row) {
    if (*passes_laid_out_ != pass_ + 1) lay_out_x();
    *passes_laid_out_ = pass_ + 1;
    const int64_t steps = multiplier_.prefetches_per_word() * columns_ / kPerWord;
    const int64_t lines = ceil_div<int64_t>(kRows * columns_ * sizeof(V), 64);
    Prefetcher at_once = prefetcher(first_row, lines);
    for (int64_t line = 0; line < lines; ++line) at_once.step();

    for (int64_t row = first_row; row < end_row; row += kRows) {
      Prefetcher ahead = prefetcher(row + kRows < end_row ? row + kRows : p_.rows, steps);
      for (int64_t column = 0; column < columns_; column += kSlab) {
        const auto expand = [&](int32_t* target, int index) {
          expand_row(target, lesser<int64_t>(row + index, p_.rows - 1), column);
        };
        multiplier_.add(expand, x_ + column * room_, slab_width(column) / kPerWord, column == 0,
                        ahead);
      }
      store(multiplier_.finish(), row, lesser<int64_t>(kRows, end_row - row));
    }
  }

  int slab_width(int64_t column) const { return lesser<int64_t>(kSlab, columns_ - column); }

  // Prefetches the nonzeros of the block at `row`, which lie together.
  Prefetcher prefetcher(int64_t row, int64_t steps) const {
    const auto offset = [&](int64_t index) {
      const int stored = matrix_.offsets[lesser<int64_t>(index, p_.rows) * matrix_.chunks];
      return lesser(greater(stored, 0), matrix_.capacity);
    };
    const int64_t count = greater(offset(row + kRows) - offset(row), 0);
    return {static_cast<const V*>(p_.nonzeros) + matrix_.first_nonzero + offset(row),
            count * int64_t{sizeof(V)}, steps};
  }

  void lay_out_x() {
    std::memset(x_, 0, columns_ * room_ * sizeof(Factor));
    for (int64_t column = 0; column < columns_; column += kSlab) {
      const int count = lesser<int64_t>(kSlab, p_.columns - column);
      for (int v = 0; v < vectors_; ++v) {
        const T* const source = p_.vector<T>(batch_, first_vector_ + v) + column;
        alignas(kVectorBytes) Factor factors[kSlab];
        for (int i = 0; i < count; ++i) factors[i] = Form::factor(source[i]);
        if (count % kPerWord) factors[count] = {};
        Factor* const target =
            x_ + column * room_ + v / kGroup * kGroup * slab_width(column) + v % kGroup * kPerWord;
        for (int i = 0; i < count; i += kPerWord) std::memcpy(target + i * kGroup, factors + i, 4);
      }
    }
  }

  JSA_INLINE void expand_row(int32_t* target, int row, int64_t column) const {
    ChunkReader<V> reader;
    const uint64_t* const bitmap = matrix_.row(row) + column / kWordBits;
    __builtin_prefetch(bitmap + kRows * matrix_.words, 0, 2);  // the same words of the next block
    if (Multiplier::kPrefetchesRows) prefetch_row(lesser(row + 2, p_.rows - 1), column);
    const int words = slab_width(column) / kWordBits;
    for (int first = 0; first < kSlab / kWordBits && first < words; first += kChunk / kWordBits) {
      const V* source = reader.nonzeros(p_, matrix_, row, (column + first * kWordBits) / kChunk);
      for (int word = first; word < lesser(first + kChunk / kWordBits, words); ++word) {
        const uint64_t bits = bitmap[word];
        if (!Multiplier::kPrefetchesRows) __builtin_prefetch(source + (kSlab + kWordBits) / 2);
        JSA_UNROLL
        for (int i = 0; i < kWordBits; i += kColumnsPerVector<Form>, target += kLanes<float>)
          *reinterpret_cast<Words32*>(target) = Form::expand(bits >> i, source);
      }
    }
  }

  // `ahead` may have brought its nonzeros no nearer than L3.
  JSA_INLINE void prefetch_row(int row, int64_t column) const {
    const auto range = [&](int64_t at) {
      return matrix_.clamped(matrix_.stored_range(row, at / kChunk));
    };
    const int begin = range(column).begin;
    const int end = begin + lesser(range(column + slab_width(column) - 1).end - begin, kSlab);
    for (int64_t i = begin; i < end; i += 64 / sizeof(V))
      __builtin_prefetch(static_cast<const V*>(p_.nonzeros) + matrix_.first_nonzero + i);
  }

  void store(const float* sums, int first_row, int rows) const {
    for (int v = 0; v < vectors_; ++v, sums += kRows) {
      Result* __restrict target = p_.result_row<Result>(batch_, first_vector_ + v) + first_row;
      for (int row = 0; row < rows; ++row) target[row] = Result::round(sums[row]);
    }
  }

  const PackedParams& p_;
  const int64_t pass_;  // counted through the batch
  const int batch_, room_, first_vector_, vectors_;
  const int64_t columns_;  // padded to whole words of the bitmap
  const PackedMatrix matrix_;
  int64_t* const passes_laid_out_;  // x_ outlives a task: this says which pass it holds
  Factor* const x_;
  Multiplier multiplier_;
};

}  // namespace jsa::cpu::JSA_ISA

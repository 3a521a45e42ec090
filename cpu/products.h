// The products of attention's tiles, which in bfloat16 run on AMX where the processor has it.
#pragma once

#include "cpu/amx.h"
#include "cpu/arena.h"
#include "cpu/panel.h"
#include "cpu/transpose_square.h"

namespace jsa::cpu::JSA_ISA {

// Packs float32 operands into pairs of bfloat16 along the depth. That is exact for the inputs, and
// rounds the weights and their gradient as a GPU's tensor cores do.
class AmxProducts {
  typedef uint32_t Words __attribute__((vector_size(kVectorBytes), may_alias));
  static constexpr int kSide = kLanes<float>, kWidth = kPanel<float>;
  // A block has 2 x 2 tiles of sums. A slab of the depth has kWords pairs.
  static constexpr int kBlock = 2 * kAmxSide, kColumns = greater(kWidth, kBlock), kWords = 64;

 public:
  AmxProducts(Arena& arena, bool is_used)
      : tiles_(is_used),
        left_(arena.take<uint32_t>(is_used * kBlock * kWords)),
        right_(arena.take<uint32_t>(is_used * kWords * kColumns)),
        sums_(arena.take<float>(is_used * kBlock * kColumns)) {}

  JSA_ONE_COPY void multiply(Into into, float* c, Strided<const float> a, const float* b, int rows,
                             int depth, int64_t c_stride) {
    for (int first = 0; first < depth; first += 2 * kWords, into = Into::kAdd) {
      const int count = lesser(2 * kWords, depth - first);
      const int words = ceil_div(count, 2 * kAmxSide) * kAmxSide;
      pack_right(b + first * kWidth, count, words);
      for (int row = 0; row < rows; row += kBlock) {
        const int height = lesser(kBlock, rows - row);
        const float* const block = a.data + row * a.row_stride + first * a.column_stride;
        if (a.column_stride == 1) {
          pack_rows(block, a.row_stride, height, count, words);
        } else {
          pack_columns(block, a.column_stride, height, count, words);
        }
        float* const target = c + row * c_stride;
        if (into == Into::kOverwrite && height == kBlock && kWidth == kColumns) {
          multiply_block<true>(target, c_stride, words);
          continue;
        }
        height > kAmxSide ? multiply_block<true>(sums_, kColumns, words)
                          : multiply_block<false>(sums_, kColumns, words);
        take_sums(into, target, c_stride, height);
      }
    }
  }

  static void leave_remainders(float* entries, int count) {
    for (int i = 0; i < count; i += kSide)
      vector_at(entries + i) -= (Vector<float>)(rounded(words_at(entries + i)) & 0xFFFF0000);
  }

 private:
  JSA_INLINE static Words words_at(const float* source) {
    Words words;
    std::memcpy(&words, source, sizeof(words));
    return words;
  }

  JSA_INLINE static void store(uint32_t* target, Words words) {
    *reinterpret_cast<Words*>(target) = words;
  }

  // Adds half a unit of bfloat16, so that the upper half is rounded. Added to the bits instead, it
  // could carry out of a NaN.
  JSA_INLINE static Words rounded(Words x) {
    return (Words)((Vector<float>)x + (Vector<float>)(x & 0xFF800000) * 0x1p-8f);
  }

  JSA_INLINE static Words paired(Words even, Words odd) { return even >> 16 | (odd & 0xFFFF0000); }

  // The upper halves of two vectors' floats, in order.
  template <int... kIndex>
  JSA_INLINE static Words narrowed(Words a, Words b, std::integer_sequence<int, kIndex...>) {
    typedef int16_t Halves __attribute__((vector_size(kVectorBytes)));
    return (Words)shuffled<2 * kIndex + 1 ...>((Halves)a, (Halves)b);
  }

  // As [pair of rows, column]. Rows from `count` on are zero, whatever the source has there.
  void pack_right(const float* source, int count, int words) const {
    uint32_t* __restrict const target = right_;
    for (int word = 0; word < words; ++word, source += 2 * kWidth) {
      JSA_UNROLL
      for (int lane = 0; lane < kWidth; lane += kSide) {
        const Words even = 2 * word < count ? words_at(source + lane) : Words{};
        const Words odd = 2 * word + 1 < count ? words_at(source + kWidth + lane) : Words{};
        store(target + word * kColumns + lane, paired(rounded(even), rounded(odd)));
      }
    }
  }

  // As [row, pair of columns], from a row-major source.
  void pack_rows(const float* source, int64_t pitch, int height, int count, int words) const {
    uint32_t* __restrict const target = left_;
    const auto pack = [&](int row, int word, const float* floats) {
      store(target + row * kWords + word,
            narrowed(rounded(words_at(floats)), rounded(words_at(floats + kSide)),
                     std::make_integer_sequence<int, 2 * kSide>{}));
    };
    for (int word = 0; word < words; word += kSide, source += 2 * kSide, count -= 2 * kSide) {
      if (count >= 2 * kSide) {
        for (int row = 0; row < height; ++row) pack(row, word, source + row * pitch);
        continue;
      }
      for (int row = 0; row < height; ++row) {
        float rest[2 * kSide];
        for (int i = 0; i < 2 * kSide; ++i) rest[i] = i < count ? source[row * pitch + i] : 0;
        pack(row, word, rest);
      }
    }
  }

  // The same from a RowTile's transpose. It holds inputs, and has room for a vector past `height`.
  void pack_columns(const float* source, int64_t pitch, int height, int count, int words) const {
    for (int word = 0; word < words; word += kSide) {
      for (int row = 0; row < height; row += kSide) {
        const auto column = [&](int index) {
          return index < count ? words_at(source + index * pitch + row) : Words{};
        };
        alignas(kVectorBytes) uint32_t square[kSide * kSide];
        JSA_UNROLL
        for (int i = 0; i < kSide; ++i)
          store(square + i * kSide, paired(column(2 * (word + i)), column(2 * (word + i) + 1)));
        transpose_square(left_ + row * kWords + word, kWords, square, kSide);
      }
    }
  }

  // Tiles 0 to 3 hold sums, 4 and 5 the left operand, and 6 and 7 the right.
  template <bool kIsTall>
  JSA_INLINE void multiply_block(float* target, int64_t pitch, int words) {
    for (int column = 0; column < kColumns; column += kBlock, target += kBlock) {
      tiles_.clear<0>(), tiles_.clear<1>();
      if (kIsTall) tiles_.clear<2>(), tiles_.clear<3>();
      for (int word = 0; word < words; word += kAmxSide) {
        const uint32_t* const right = right_ + word * kColumns + column;
        tiles_.load<4>(left_ + word, kWords);
        tiles_.load<6>(right, kColumns);
        tiles_.add_product<0, 4, 6>();
        tiles_.load<7>(right + kAmxSide, kColumns);
        tiles_.add_product<1, 4, 7>();
        if (!kIsTall) continue;
        tiles_.load<5>(left_ + kAmxSide * kWords + word, kWords);
        tiles_.add_product<2, 5, 6>();
        tiles_.add_product<3, 5, 7>();
      }
      tiles_.store<0>(target, pitch), tiles_.store<1>(target + kAmxSide, pitch);
      if (!kIsTall) continue;
      float* const lower = target + kAmxSide * pitch;
      tiles_.store<2>(lower, pitch), tiles_.store<3>(lower + kAmxSide, pitch);
    }
  }

  JSA_INLINE void take_sums(Into into, float* target, int64_t pitch, int height) const {
    const float* sums = sums_;
    for (int row = 0; row < height; ++row, target += pitch, sums += kColumns) {
      JSA_UNROLL
      for (int lane = 0; lane < kWidth; lane += kSide) {
        Vector<float>& total = vector_at(target + lane);
        total = into == Into::kAdd ? total + vector_at(sums + lane) : vector_at(sums + lane);
      }
    }
  }

  AmxTiles tiles_;
  uint32_t *const left_, *const right_;
  float* const sums_;
};

// Every pass takes its scores from here, since they must match the forward pass's bit for bit.
template <typename Real>
class Products {
 public:
  Products(const Problem& p, Arena& arena) : on_amx_(p.on_amx), amx_(arena, p.on_amx) {}

  // c[rows, panel] = or += a[rows, depth] @ b[depth, panel]
  template <Into kInto>
  void multiply(Real* c, Strided<const Real> a, const Real* b, int rows, int depth,
                int64_t c_stride = kPanel<Real>) {
    if constexpr (kHasAmx && std::is_same_v<Real, float>) {
      if (on_amx_) return amx_.multiply(kInto, c, a, b, rows, depth, c_stride);
    }
    JSA_ISA::multiply<kInto>(c, a, b, rows, depth, c_stride);
  }

  // Calls `multiply()`, which reads `operand`. If that rounds it, the operand is replaced by what
  // was lost, for a second call.
  template <typename Multiply>
  void without_rounding(Real* operand, int count, Multiply multiply) const {
    multiply();
    if constexpr (kHasAmx && std::is_same_v<Real, float>) {
      if (on_amx_) AmxProducts::leave_remainders(operand, count), multiply();
    }
  }

 private:
  const bool on_amx_;
  AmxProducts amx_;
};

}  // namespace jsa::cpu::JSA_ISA

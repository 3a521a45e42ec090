// Copies the nonzeros of a packed matrix into shared memory, a chunk of eight rows at a time.
#pragma once

#include "cuda/packed/types.cuh"
#include "cuda/packed/words.cuh"

namespace jsa::cuda::packed {

// One chunk of a row.
template <typename V>
struct alignas(16) StagedRow {
  // 16 spare bytes, since copies start from the aligned address below the first nonzero.
  char nonzeros[kChunk * sizeof(V) + 16];
  Vector<HalfWord, 2> words[kChunk / kWordBits];
};

// Lane 4r + w of a warp looks after word w of row r. Offsets and bits load a turn before the
// nonzeros that they locate.
template <typename V>
class RowLoader {
  static constexpr uint32_t kPerUnit = 16 / sizeof(V);  // cp.async copies units of 16 bytes
  static constexpr int kLineUnits = 8;

 public:
  JSA_DEVICE RowLoader(const PackedParams& p, int batch, int row, int chunk, int chunk_step)
      : matrix_(p.matrix(batch)), lane_(threadIdx.x % 32), word_step_(4 * chunk_step) {
    lead_ = matrix_.first_nonzero % (kLineUnits * kPerUnit);
    const int64_t start = matrix_.first_nonzero - lead_;
    nonzeros_ = opaque(static_cast<const V*>(p.nonzeros) + start);
    whole_units_ = lesser<int64_t>((p.all_nonzeros() - start) / kPerUnit, INT32_MAX);
    word_ = 4 * chunk + lane_ % 4, words_ = row < p.rows ? matrix_.words : 0;
    row = lesser(row, p.rows - 1);
    matrix_.bitmap = opaque(matrix_.row(row));
    matrix_.offsets = opaque(matrix_.offsets + int64_t{row} * matrix_.chunks);
    look_up();
  }

  // `row` is the lane's StagedRow, in shared memory.
  JSA_DEVICE void start_next(uint32_t row) {
    const NonzeroRange range = matrix_.clamped(range_);
    const uint32_t begin = lead_ + range.begin, end = lead_ + range.end;
    const uint32_t first = begin / kPerUnit, all = (end + kPerUnit - 1) / kPerUnit - first;
    const uint32_t units = lesser(all, whole_units_ - first);
    store_words(row, row + begin % kPerUnit * sizeof(V), word_ < words_ ? bits_ : uint2{});
    // Eight lanes copy a row together, so that each of their turns is one line of the cache.
    JSA_UNROLL
    for (int i = 0; i < 2; ++i) {
      copy_units(row + (i - lane_ / 4 % 2) * int{sizeof(StagedRow<V>)},
                 __shfl_sync(kAllLanes, first, 4 * i, 8), __shfl_sync(kAllLanes, units, 4 * i, 8));
    }
    if (units < all) {  // The array ends within the last unit.
      V* const staged = static_cast<V*>(__cvta_shared_to_generic(row));
      JSA_LOOP
      for (uint32_t i = whole_units_ * kPerUnit + lane_ % 4; i < end; i += 4)
        staged[i - first * kPerUnit] = nonzeros_[i];
    }
    word_ += word_step_;
    look_up();
  }

 private:
  // Past the matrix's edge this loads its last entries, and `start_next` then clears the bits.
  // Choosing zeros here would wait for the loads.
  JSA_DEVICE void look_up() {
    const int32_t* const offsets =
        matrix_.offsets + lesser<uint32_t>(word_ / 4, matrix_.chunks - 1);
    range_ = {__ldg(offsets), __ldg(offsets + 1)};
    asm("ld.global.nc.L2::128B.v2.u32 {%0, %1}, [%2];"
        : "=r"(bits_.x), "=r"(bits_.y)
        : "l"(matrix_.bitmap + lesser<uint32_t>(word_, matrix_.words - 1)));
  }

  JSA_DEVICE void store_words(uint32_t row, uint32_t first_nonzero, uint2 bits) const {
    const int low = __popc(bits.x), count = low + __popc(bits.y), word = lane_ % 4;
    const int before = __shfl_up_sync(kAllLanes, count, 1, 4), two = word ? before + count : count;
    const int earlier = __shfl_up_sync(kAllLanes, two, 2, 4);
    const uint32_t address = first_nonzero + sizeof(V) * (two - count + (word >= 2 ? earlier : 0));
    static_cast<StagedRow<V>*>(__cvta_shared_to_generic(row))->words[word] = {
        {{bits.x, address}, {bits.y, address + low * uint32_t{sizeof(V)}}}};
  }

  JSA_DEVICE void copy_units(uint32_t row, uint32_t first, uint32_t units) const {
    const int own = lane_ % kLineUnits - first % kLineUnits, left = units - own;
    const uint4* const source = opaque(reinterpret_cast<const uint4*>(nonzeros_) + (first + own));
    const uint32_t target = opaque(row + 16 * own);
    JSA_UNROLL
    for (int unit = 0; unit <= kChunk / kPerUnit; unit += kLineUnits) {
      if (unit < left && (unit || own >= 0)) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target + 16 * unit),
                     "l"(source + unit)
                     : "memory");
      }
    }
  }

  PackedMatrix matrix_;   // from the lane's row on
  const V* nonzeros_;     // from the line of the cache in which the matrix starts
  uint32_t lead_;         // the nonzeros of earlier matrices in that line
  uint32_t whole_units_;  // from there to the end of the array
  const int lane_, word_step_;
  uint32_t word_, words_;
  NonzeroRange range_;
  uint2 bits_;
};

}  // namespace jsa::cuda::packed

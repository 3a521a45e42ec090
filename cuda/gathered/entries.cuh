// The gathering kernels' schedule where too few heads share a query's list to fill an mma tile. The
// entries are sorted by key block, and a thread block owns consecutive ones: the queries that chose
// one key block, or a few. Each entry gets a partial result, and merge_entries.cu merges a query's.
#pragma once

#include "cuda/gathered/walk.cuh"

namespace jsa::cuda::gathered {

// The heads of one example that share their lists and keys.
struct HeadSet {
  int batch, first_head;
};

// The key block of one entry by query, after masking. See Walk for the encoding of the indices.
struct ListedBlock {
  int block;  // -1 if it keeps nothing
  bool is_masked;

  JSA_DEVICE static ListedBlock of(const RowParams& p, HeadSet set, int entry) {
    const RowLists& lists = p.by_query;
    const Table& masked = p.masking.by_query.indices;
    const int index =
        masked ? masked.of<int32_t>(set.batch, set.first_head)[entry]
               : lists.indices[lists.matrix(set.batch, set.first_head) * lists.num_entries + entry];
    const bool is_masked = masked && index < -1;
    const int block = is_masked ? -2 - index : index;
    return {block >= 0 && block < p.by_key.num_block_rows ? block : -1, is_masked};
  }
};

// A row of a thread block: one entry, in one head.
struct EntryRow {
  int token, member, entry;  // the token and the entry are -1 for padding
  ListedBlock listed;
};

// The counterpart of Owned, in schedule.cuh.
struct OwnedEntries {
  int batch, first_head, set;
  const EntryRow* rows;
  int num_rows;

  JSA_DEVICE int token(int row) const { return rows[row].token; }
  JSA_DEVICE int head(int row) const { return first_head + rows[row].member; }
  JSA_DEVICE int place(int row, int shift) const { return greater(rows[row].entry, 0) << shift; }

  // Results are [sets, entries, heads of a set].
  struct Results {
    int batch;
    const EntryRow* rows;

    JSA_DEVICE int token(int row) const { return rows[row].entry; }
    JSA_DEVICE int head(int row) const { return rows[row].member; }
  };

  JSA_DEVICE int address(int row) const { return token(row); }
  JSA_DEVICE Results results() const { return {set, rows}; }
  JSA_DEVICE static const AttentionState& state(const AttentionState& whole) { return whole; }
  JSA_DEVICE static bool takes_sinks() { return false; }  // The merge does.
};

// The counterpart of Walk. It streams each distinct key block of the owned rows in turn, and masks
// out the rows that list another.
template <int kRows>
class EntryWalk {
 public:
  JSA_DEVICE EntryWalk(const RowParams& p, const OwnedEntries& owned)
      : p_(p), owned_(owned), offset_(width()) {}

  JSA_DEVICE bool next(Step<kRows>& step) {
    offset_ += kRows;
    if ((offset_ >= width() || first_key() >= p_.key.tokens) && !next_block()) return false;
    const uint32_t* const key_mask = key_mask_bits(p_.masking, owned_.batch);
    bool is_partial = drops_pairs_;
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      const int key = first_key() + 32 * i + lane();
      const bool is_kept =
          offset_ + 32 * i < width() && key < p_.key.tokens && !is_excluded(key_mask, key);
      step.tokens[i] = is_kept ? key : -1,
      step.places[i] = (offset_ + 32 * i + lane()) & (width() - 1);
      is_partial |= !is_kept;
    }
    step.is_partial = __any_sync(kAllLanes, is_partial);
    step.head = owned_.first_head;
    return true;
  }

  // `step` must be the last one that `next` gave.
  JSA_DEVICE KeptEntries<kRows> kept(const Step<kRows>& step, int first_row) const {
    if (!step.is_partial) return {};
    Words<kRows / 32> words[2];
    const EntryRow* const rows = owned_.rows + first_row + fragment_row(0);
    JSA_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      const uint32_t present = __ballot_sync(kAllLanes, step.tokens[i] >= 0);
      JSA_UNROLL
      for (int half = 0; half < 2; ++half) {
        const bool has_pairs = present && rows[8 * half].listed.block == block_;
        words[half].word[i] = has_pairs ? present & kept_word(rows[8 * half], 32 * i) : 0;
      }
    }
    KeptEntries<kRows> kept(words);
    if (!p_.masking.query_ids) return kept;
    const int32_t* const of_queries = p_.masking.query_ids.of<int32_t>(owned_.batch);
    const int32_t* const of_keys = p_.masking.key_ids.of<int32_t>(owned_.batch);
    const int own[] = {of_queries[greater(rows[0].token, 0)],
                       of_queries[greater(rows[8].token, 0)]};
    kept.narrow([&](int i) {
      return own[half_of(i)] ==
             __ldg(of_keys + p_.masking.key_ids.column(first_key() + fragment_column(i)));
    });
    return kept;
  }

 private:
  JSA_DEVICE int width() const { return 1 << p_.by_query.other_shift; }
  JSA_DEVICE int first_key() const { return (block_ << p_.by_query.other_shift) + offset_; }

  JSA_DEVICE bool next_block() {
    unsigned least = ~0u;
    for (int row = lane(); row < owned_.num_rows; row += 32) {
      const int block = owned_.rows[row].listed.block;
      if (block > block_) least = lesser<unsigned>(least, block);
    }
    least = __reduce_min_sync(kAllLanes, least);
    if (least > INT32_MAX) return false;
    block_ = least, offset_ = 0;
    bool drops_pairs = p_.by_query.slots;
    for (int n = lane(); n < owned_.num_rows; n += 32) {
      const EntryRow& row = owned_.rows[n];
      const bool crosses = p_.masking.is_causal && row.token - first_key() < width() - 1;
      drops_pairs |=
          row.token >= 0 && (row.listed.block != block_ || row.listed.is_masked || crosses);
    }
    drops_pairs_ = drops_pairs;
    return true;
  }

  // A bit for each of 32 keys, from `ahead` keys past the step's first: whether `row` keeps it.
  JSA_DEVICE uint32_t kept_word(const EntryRow& row, int ahead) const {
    const RowLists& lists = p_.by_query;
    const RowWalk<> walk(lists, lists.matrix(owned_.batch, owned_.first_head));
    const TileMask mask{nullptr, row.listed.is_masked, p_.masking.is_causal};
    const Origin at{owned_.batch, owned_.first_head + row.member, row.token, first_key() + ahead};
    return kept_words<Axis::kQuery, 1>(p_.masking, mask, at).word[0] &
           walk.kept_bits((int64_t{row.entry} << lists.other_shift) + offset_ + ahead);
  }

  const RowParams& p_;
  const OwnedEntries& owned_;
  int block_ = -1, offset_;
  bool drops_pairs_ = false;  // the current block may be partial in one of this lane's rows
};

// The counterpart of Schedule, for `sets` HeadSets from `first_set` on.
struct EntrySchedule {
  int first_set, sets;
  Divisor together, sets_per_example, blocks_per_set;

  int64_t blocks(const RowParams&) const { return int64_t{sets} * blocks_per_set.value(); }

  JSA_DEVICE HeadSet head_set(int set) const {
    return {(first_set + set) / sets_per_example,
            (first_set + set) % sets_per_example * together.value()};
  }

  // Every thread of the block must call this.
  template <int kOwnRows>
  JSA_DEVICE OwnedEntries own(const RowParams& p) const {
    __shared__ EntryRow rows[kOwnRows];
    const int block = blockIdx.x, set = block / blocks_per_set;
    const HeadSet heads = head_set(set);
    if (threadIdx.x < kOwnRows) {
      const int number = block % blocks_per_set * kOwnRows + threadIdx.x,
                sorted = number / together;
      const RowWalk<> by_key(p.by_key, p.by_key.matrix(heads.batch, heads.first_head));
      EntryRow row{-1, number % together, -1, {-1, false}};
      if (sorted < p.by_key.num_entries) {
        const int token = by_key.in_block(0, sorted).token, entry = by_key.place_of(sorted);
        const ListedBlock listed = ListedBlock::of(p, heads, entry);
        if (token >= 0 && listed.block >= 0) row = {token, row.member, entry, listed};
      }
      rows[threadIdx.x] = row;
    }
    __syncthreads();
    return {heads.batch, heads.first_head, set, rows, kOwnRows};
  }

  template <int kRows, bool>
  JSA_DEVICE EntryWalk<kRows> walk(const RowParams& p, const OwnedEntries& owned) const {
    return {p, owned};
  }
};

}  // namespace jsa::cuda::gathered

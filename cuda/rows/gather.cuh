// The row engine's kernel, which every pass shares. A subwarp walks one token's pairs, or a chunk
// of them.
//
// A Pass has Params, Subwarp, kThreads, kRegisters, kHasGroups, lists(p), grid(p), saved_width(p),
// offset(p, batch) and a constructor for an Owner, and then:
//   begin_head(head)       before each list
//   look_up(pair) -> Item  once for each pair, in its own lanes
//   gather(item)           starts the loads of a round
//   absorb(item)           uses them
//   finish_sums()          after each list, while the warp is still together
//   save(chunk)            stores the partial sums of a chunk of a long list: see Chunks
//   add_saved(chunk)       adds those to the block row's own
//   store()                writes the results
#pragma once

#include "cuda/device/chunks.cuh"
#include "cuda/rows/subwarp.cuh"

namespace jsa::cuda::rows {

// A subwarp takes one token of one owned head, and walks the lists of `group` query heads.
struct Grid {
  int batch, group;
  Divisor own_heads, tokens;

  JSA_INLINE int heads() const { return own_heads.value() * group; }
};

// The token and head whose results a subwarp computes.
struct Owner {
  int batch, token, head;
};

// The sums are [batch, heads, count, tokens of a block, width].
template <typename Real>
JSA_DEVICE Real* saved_chunk(const Grid& grid, const Chunks& chunks, int shift, Owner owner,
                             int chunk) {
  const int64_t index = (int64_t{owner.batch} * grid.heads() + owner.head) * chunks.count + chunk;
  return static_cast<Real*>(chunks.sums) +
         (index << shift | (owner.token & ((1 << shift) - 1))) * chunks.width;
}

// A warp's subwarps all loop until the last is done, since their shuffles need every lane.
template <typename Pass, typename Subwarp = typename Pass::Subwarp>
JSA_DEVICE void absorb_pairs(Pass& pass, const typename Subwarp::Walk& walk, int token,
                             PairRange range) {
  const auto look_up = [&](int first) {
    const int number = first + Subwarp::own_pair();
    return pass.look_up(number < range.end ? walk.pair(token, number)
                                           : typename Subwarp::Pair{-1, -1});
  };
  auto item = look_up(range.begin);
  for (int first = range.begin; __any_sync(kAllLanes, first < range.end);) {
    pass.gather(item);
    first = lesser(first + Subwarp::kRound, range.end);
    const auto next = look_up(first);
    pass.absorb(item);
    item = next;
  }
}

// For a subwarp of the launch over chunks: sets its chunk, and returns its query head and its row
// of the pattern, in the block row where the chunk starts.
template <typename Walk>
JSA_DEVICE Owner find_chunk(const RowLists& lists, const Grid& grid, const Chunks& chunks,
                            int subwarp, int& chunk) {
  const int shift = lists.own_shift, matrix = (subwarp >> shift) / chunks.count;
  const int batch = matrix / grid.heads(), head = matrix % grid.heads();
  chunk = (subwarp >> shift) % chunks.count;
  const int block_row =
      Walk(lists, lists.matrix(batch, head)).block_row_of(chunks.first_entry(lists, chunk));
  return {batch, block_row << shift | (subwarp & ((1 << shift) - 1)), head};
}

template <typename Pass, typename Subwarp = typename Pass::Subwarp>
__global__ void __launch_bounds__(Pass::kThreads, 65536 / Pass::kThreads / Pass::kRegisters)
    gather_kernel(const __grid_constant__ typename Pass::Params p, const Grid grid,
                  const Chunks chunks, bool of_chunks, unsigned num_subwarps,
                  const __grid_constant__ Tables tables) {
  using Walk = typename Subwarp::Walk;
  const RowLists& lists = Pass::lists(p);
  const unsigned index =
      blockIdx.x * (Pass::kThreads / Subwarp::kLanes) + threadIdx.x / Subwarp::kLanes;
  // Tokens vary fastest, so that the subwarps of a block gather from the same head through L1.
  const int subwarp = lesser(index, num_subwarps - 1), matrix = subwarp / grid.tokens;
  Owner owner{matrix / grid.own_heads, subwarp % grid.tokens, matrix % grid.own_heads};
  int first_head = owner.head * grid.group, chunk = -1;
  bool needed = index < num_subwarps;
  if (of_chunks) {
    owner = find_chunk<Walk>(lists, grid, chunks, subwarp, chunk);
    first_head = owner.head;
    owner.head /= grid.group;
    const Walk walk(lists, lists.matrix(owner.batch, first_head));
    const PairRange later = chunks.later(walk.pairs(owner.token));
    const int64_t token = int64_t{owner.token} - Pass::offset(p, owner.batch);
    needed &=
        later.begin <= chunk && chunk < later.end && token >= 0 && token < grid.tokens.value();
    owner.token = needed ? token : 0;
  }
  if constexpr (std::is_same_v<typename Pass::Params, RowParams>) {
    needed = needed && Pass::is_wanted(p, owner);
  }
  if (!__any_sync(kAllLanes, needed)) return;
  const int row = Subwarp::kIsPlain ? owner.token
                                    : pattern_row(lists, Pass::offset(p, owner.batch), owner.token);

  const auto saved = [&](int head, int number) {
    return saved_chunk<typename Subwarp::Real>(grid, chunks, lists.own_shift,
                                               {owner.batch, row, head}, number);
  };
  Pass pass(p, tables, owner);
  const int members = Pass::kHasGroups && !of_chunks ? grid.group : 1;
  for (int member = 0; member < members; ++member) {
    const int head = first_head + member;
    const Walk walk(lists, lists.matrix(owner.batch, head));
    const PairRange pairs = needed ? chunks.taken_by(walk.pairs(row), chunk) : PairRange{0, 0};
    pass.begin_head(head);
    absorb_pairs(pass, walk, row, pairs);
    pass.finish_sums();
    if (of_chunks || !chunks.count || !chunks.width) continue;
    // Recomputed here, so that it holds no registers through the loop over pairs.
    const PairRange later = chunks.later(walk.pairs(row));
    _Pragma("unroll 4")
    for (int number = later.begin; number < later.end; ++number)
      pass.add_saved(saved(head, number));
  }
  if (needed) of_chunks ? pass.save(saved(first_head, chunk)) : pass.store();
}

}  // namespace jsa::cuda::rows

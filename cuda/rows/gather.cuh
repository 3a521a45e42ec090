// The row engine's two kernels, which every pass shares. A team walks one line's entries.
//
// So that no single team sets the time, a long line keeps only its entries up to the next multiple
// of kPieceEntries. An earlier kernel gives each further piece its own team, which finds its line
// by bisection, and the line's team adds what those saved. That needs nothing from the plan.
//
// A Pass has: Team, kOwn, lists(p), a constructor for a line, absorb(head, walk_batches),
// save(piece), add_saved(piece) and store().
#pragma once

#include "common/row_walk.h"
#include "cuda/rows/team.cuh"

namespace jsa::cuda::rows {

constexpr int kThreads = 128;

struct Line {
  int batch, token, head;  // the head of the owned tensor
};

// The pieces that start inside a long line, after its first entry. Piece n starts at entry
// (n + 1) * kPieceEntries.
JSA_DEVICE EntryRange later_pieces(EntryRange entries) {
  if (entries.end - entries.begin <= kPieceEntries) return {0, 0};
  return {entries.begin / kPieceEntries, (entries.end - 1) / kPieceEntries};
}

template <typename Real>
JSA_DEVICE Real* saved_piece(const RowParams& p, void* pieces, int batch, int head, int piece) {
  const int64_t first =
      (int64_t{batch} * p.query.heads + head) * (p.by_query.num_entries / kPieceEntries);
  return static_cast<Real*>(pieces) + (first + piece) * (p.key.width + p.value.width);
}

// Teams of a warp go round together, for their shuffles; -1 stands in for a missing entry.
template <typename Pass, typename Walk>
JSA_DEVICE void absorb_entries(Pass& pass, const Walk& walk, int head, int line, EntryRange range) {
  constexpr int kBatch = Pass::Team::kBatch;
  pass.absorb(head, [&](auto visit) {
    for (int first = range.begin; __any_sync(kAllLanes, first < range.end);
         first = lesser(first + kBatch, range.end)) {
      int tokens[kBatch];
      JSA_UNROLL
      for (int e = 0; e < kBatch; ++e)
        tokens[e] = first + e < range.end ? walk.other(line, first + e) : -1;
      visit(tokens);
    }
  });
}

template <typename Pass>
JSA_DEVICE int64_t team_index() {
  return (int64_t{blockIdx.x} * kThreads + threadIdx.x) / Pass::Team::kLanes;
}

template <typename Pass, typename Params>
__global__ void __launch_bounds__(kThreads)
    pieces_kernel(const __grid_constant__ Params p, void* pieces, int64_t num_teams) {
  // Teams past the end repeat the last one's work, and save nothing.
  const int64_t team = lesser(team_index<Pass>(), num_teams - 1);
  const RowLists& lists = Pass::lists(p);
  const int per_head = lists.num_entries / kPieceEntries, piece = team % per_head;
  const int head = team / per_head % p.query.heads, batch = team / per_head / p.query.heads;
  const RowWalk<Pass::kOwn> walk(p, lists, batch, head);

  const int first = (piece + 1) * kPieceEntries;
  int line = 0;
  for (int above = lists.num_lines; above - line > 1;) {
    const int middle = line + (above - line) / 2;
    (walk.entries(middle).begin <= first ? line : above) = middle;
  }
  const EntryRange entries = walk.entries(line), later = later_pieces(entries);
  const bool needed = team == team_index<Pass>() && later.begin <= piece && piece < later.end;
  if (!__any_sync(kAllLanes, needed)) return;

  Pass pass(p, {batch, line, Pass::kOwn == Axis::kQuery ? head : p.key_head(head)});
  const int count = needed ? lesser(kPieceEntries, entries.end - first) : 0;
  absorb_entries(pass, walk, head, line, {first, first + count});
  if (needed) pass.save(saved_piece<typename Pass::Team::Real>(p, pieces, batch, head, piece));
}

template <typename Pass, typename Params>
__global__ void __launch_bounds__(kThreads)
    lines_kernel(const __grid_constant__ Params p, void* pieces, int64_t num_teams) {
  // Lines vary fastest, so that the teams running together gather from the same head.
  const int64_t team = lesser(team_index<Pass>(), num_teams - 1);
  const Tensor& own = Pass::kOwn == Axis::kQuery ? p.query : p.key;
  const int matrix = team / own.tokens, group = p.query.heads / own.heads;
  const Line line{matrix / own.heads, static_cast<int>(team - int64_t{matrix} * own.tokens),
                  matrix % own.heads};

  Pass pass(p, line);
  for (int head = line.head * group; head < (line.head + 1) * group; ++head) {
    const RowWalk<Pass::kOwn> walk(p, Pass::lists(p), line.batch, head);
    EntryRange entries = walk.entries(line.token);
    const EntryRange later = later_pieces(entries);
    if (later.begin < later.end) entries.end = (later.begin + 1) * kPieceEntries;
    absorb_entries(pass, walk, head, line.token, entries);
    _Pragma("unroll 4")
    for (int piece = later.begin; piece < later.end; ++piece) {
      pass.add_saved(saved_piece<typename Pass::Team::Real>(p, pieces, line.batch, head, piece));
    }
  }
  if (team == team_index<Pass>()) pass.store();
}

template <typename Pass, typename Params>
cudaError_t run_pass(const Params& p, const Launch& launch, void* pieces) {
  const auto start = [&](auto kernel, int64_t teams) {
    const int64_t blocks = ceil_div<int64_t>(teams, kThreads / Pass::Team::kLanes);
    if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
    return blocks ? start_kernel(kernel, blocks, kThreads, 0, launch, p, pieces, teams)
                  : cudaSuccess;
  };
  const Tensor& own = Pass::kOwn == Axis::kQuery ? p.query : p.key;
  const int per_head = p.by_query.num_entries / kPieceEntries;
  JSA_RETURN_IF_ERROR(
      start(pieces_kernel<Pass, Params>, int64_t{p.batch} * p.query.heads * per_head));
  return start(lines_kernel<Pass, Params>, int64_t{p.batch} * own.heads * own.tokens);
}

}  // namespace jsa::cuda::rows

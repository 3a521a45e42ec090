// The row engine's kernel, which every pass shares. A team walks one token's pairs, or a piece of
// them.
//
// A Pass has Params, Team, kThreads, kRegisters, kHasGroups, lists(p), grid(p), saved_width(p),
// offset(p, batch) and a constructor for a Line, and then:
//   begin_head(head)       before each list
//   look_up(pair) -> Item  once for each pair, in its own lanes
//   gather(item)           starts the loads of a round
//   absorb(item)           uses them
//   finish_sums()          after each list, while the warp is still together
//   save(piece), add_saved(piece) and store()
#pragma once

#include "cuda/device/pieces.cuh"
#include "cuda/rows/team.cuh"

namespace jsa::cuda::rows {

// A team's share of a pass is one token of one own head, and the lists of all heads in its group.
struct Grid {
  int batch, group;
  Divisor own_heads, tokens;

  JSA_INLINE int heads() const { return own_heads.value() * group; }
};

struct Line {
  int batch, token, head;
};

// The sums are [batch, heads, count, tokens of a block, width].
template <typename Real>
JSA_DEVICE Real* saved_piece(const Grid& grid, const Pieces& pieces, int shift, Line line,
                             int piece) {
  const int64_t index = (int64_t{line.batch} * grid.heads() + line.head) * pieces.count + piece;
  return static_cast<Real*>(pieces.sums) +
         (index << shift | (line.token & ((1 << shift) - 1))) * pieces.width;
}

// Teams of a warp go round together, for their shuffles.
template <typename Pass, typename Team = typename Pass::Team>
JSA_DEVICE void absorb_pairs(Pass& pass, const typename Team::Walk& walk, int token,
                             PairRange range) {
  const auto look_up = [&](int first) {
    const int number = first + Team::own_pair();
    return pass.look_up(number < range.end ? walk.pair(token, number)
                                           : typename Team::Pair{-1, -1});
  };
  auto item = look_up(range.begin);
  for (int first = range.begin; __any_sync(kAllLanes, first < range.end);) {
    pass.gather(item);
    first = lesser(first + Team::kRound, range.end);
    const auto next = look_up(first);
    pass.absorb(item);
    item = next;
  }
}

// Piece n of a head, and a row of the pattern in the line that it starts in.
template <typename Walk>
JSA_DEVICE Line find_piece(const RowLists& lists, const Grid& grid, const Pieces& pieces, int team,
                           int& piece) {
  const int shift = lists.own_shift, matrix = (team >> shift) / pieces.count;
  const int batch = matrix / grid.heads(), head = matrix % grid.heads();
  piece = (team >> shift) % pieces.count;
  const int line = Walk(lists, lists.matrix(batch, head)).line_of(pieces.first_entry(lists, piece));
  return {batch, line << shift | (team & ((1 << shift) - 1)), head};
}

template <typename Pass, typename Team = typename Pass::Team>
__global__ void __launch_bounds__(Pass::kThreads, 65536 / Pass::kThreads / Pass::kRegisters)
    gather_kernel(const __grid_constant__ typename Pass::Params p, const Grid grid,
                  const Pieces pieces, bool of_pieces, unsigned num_teams,
                  const __grid_constant__ Tables tables) {
  using Walk = typename Team::Walk;
  const RowLists& lists = Pass::lists(p);
  const unsigned index = blockIdx.x * (Pass::kThreads / Team::kLanes) + threadIdx.x / Team::kLanes;
  // Tokens vary fastest, so that the teams of a block gather from the same head through L1.
  const int team = lesser(index, num_teams - 1), matrix = team / grid.tokens;
  Line line{matrix / grid.own_heads, team % grid.tokens, matrix % grid.own_heads};
  int first_head = line.head * grid.group, piece = -1;
  bool needed = index < num_teams;
  if (of_pieces) {
    line = find_piece<Walk>(lists, grid, pieces, team, piece);
    first_head = line.head;
    line.head /= grid.group;
    const Walk walk(lists, lists.matrix(line.batch, first_head));
    const PairRange later = pieces.later(walk.pairs(line.token));
    const int64_t token = int64_t{line.token} - Pass::offset(p, line.batch);
    needed &=
        later.begin <= piece && piece < later.end && token >= 0 && token < grid.tokens.value();
    line.token = needed ? token : 0;
  }
  if constexpr (std::is_same_v<typename Pass::Params, RowParams>) {
    needed = needed && Pass::is_wanted(p, line);
  }
  if (!__any_sync(kAllLanes, needed)) return;
  const int row =
      Team::kIsPlain ? line.token : pattern_row(lists, Pass::offset(p, line.batch), line.token);

  const auto saved = [&](int head, int number) {
    return saved_piece<typename Team::Real>(grid, pieces, lists.own_shift, {line.batch, row, head},
                                            number);
  };
  Pass pass(p, tables, line);
  const int members = Pass::kHasGroups && !of_pieces ? grid.group : 1;
  for (int member = 0; member < members; ++member) {
    const int head = first_head + member;
    const Walk walk(lists, lists.matrix(line.batch, head));
    const PairRange pairs = needed ? pieces.share(walk.pairs(row), piece) : PairRange{0, 0};
    pass.begin_head(head);
    absorb_pairs(pass, walk, row, pairs);
    pass.finish_sums();
    if (of_pieces || !pieces.count || !pieces.width) continue;
    const PairRange later = pieces.later(walk.pairs(row));  // anew, to spare the loop's registers
    _Pragma("unroll 4")
    for (int number = later.begin; number < later.end; ++number)
      pass.add_saved(saved(head, number));
  }
  if (needed) of_pieces ? pass.save(saved(first_head, piece)) : pass.store();
}

}  // namespace jsa::cuda::rows

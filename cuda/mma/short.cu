// The launchers for sequences of at most 64 tokens.
#include "cuda/dispatch.cuh"
#include "cuda/mma/forward.cuh"
#include "cuda/mma/short_backward.cuh"

namespace jsa::cuda::mma {
namespace {

// Several rounds of blocks even out their times, and a longer run of examples saves atomics.
constexpr int kBlocksPerProcessor = 12;

bool is_short(const AttentionParams& p) {
  const bool is_in_order = !p.query.addresses && !p.key.addresses && !p.accumulates;
  return is_in_order && greater(p.query.tokens, p.key.tokens) <= short_pass::kTokens;
}

// Whether a pair's terms of the program's sums go to the same entries in every example.
bool examples_share_sums(const ScoreProgram& program) {
  std::vector<bool> varies(program.num_operations);
  for (int n = 0; n < program.num_operations; ++n) {
    const Operation& x = program.operations[n];
    const bool has_table = x.is_load() || x.is_sum();
    bool found = x.code == Code::k_score || (has_table && program.tables[x.data].batch.count > 1);
    // A sum's last argument is its term.
    for (int i = 0; i < 3 - x.is_sum(); ++i) found |= x.args[i] >= 0 && varies[x.args[i]];
    if (found && x.is_sum()) return false;
    varies[n] = found;
  }
  return true;
}

}  // namespace

cudaError_t short_forward(const AttentionParams& p, const Launch& launch) {
  if (!is_short(p)) return cudaErrorInvalidValue;
  return with_head_size<forward_pass::ShortConfig, 32, 64>(p, launch, [&](auto config) {
    using C = decltype(config);
    const auto schedule = Schedule::make<Axis::kQuery>(p, launch.l2_bytes, p.query.heads, kTile);
    return start_attention(Slot::kByQuery, kListed<forward_pass::forward_kernel<C>>,
                           schedule.num_items, kThreads, sizeof(typename C::Storage), launch, p,
                           schedule);
  });
}

cudaError_t short_backward(const BackwardParams& p, const Launch& launch) {
  using namespace short_pass;
  if (!is_short(p) || p.only_measures || p.d_key.heads != p.query.heads)
    return cudaErrorInvalidValue;
  const int most_runs = ceil_div(kBlocksPerProcessor * launch.multiprocessors, p.query.heads);
  const Runs runs{ceil_div(p.batch, most_runs),
                  p.scores.program && !p.reproducible && examples_share_sums(*p.scores.program)};
  return with_head_size<Config, 32, 64>(p, launch, [&](auto config) {
    using C = decltype(config);
    return start_attention(Slot::kByQuery, kListed<backward_kernel<C>>,
                           ceil_div(p.batch, runs.examples) * p.query.heads, kThreads,
                           sizeof(typename C::Storage), launch, p, runs);
  });
}

}  // namespace jsa::cuda::mma

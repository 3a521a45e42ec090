// The only CPU file that sees XLA: decodes a call and spreads its tasks over XLA's threads.
#include <sys/mman.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>

#include "common/attention_call.h"
#include "common/handlers.h"
#include "common/packed_call.h"
#include "common/paged_call.h"
#include "common/selection_call.h"
#include "common/step_call.h"
#include "cpu/instruction_sets.h"
#include "cpu/transpose.h"

namespace jsa {
namespace {

// The caller works too, and waits only for tasks that have been started. Waiting for the pool
// itself would deadlock once independent calls fill it. A helper that starts after the call has
// returned finds nothing left, and touches only this object.
template <typename Params>
class SharedTasks {
 public:
  SharedTasks(const Params& p, cpu::Tasks<Params> tasks) : p_(p), tasks_(tasks) {}

  // False if there was no memory for this worker's scratch.
  bool work() {
    if (next_ >= tasks_.count) return true;
    const size_t bytes =
        (tasks_.scratch_bytes / cpu::kScratchAlignment + 1) * cpu::kScratchAlignment;
    void* const scratch = std::aligned_alloc(cpu::kScratchAlignment, bytes);
    if (!scratch) return false;
    std::memset(scratch, 0, cpu::kScratchAlignment);
    int64_t done = 0;
    for (int64_t task; (task = next_++) < tasks_.count; ++done) tasks_.run(p_, task, scratch);
    std::free(scratch);
    std::lock_guard lock(mutex_);
    if ((finished_ += done) == tasks_.count) all_finished_.notify_one();
    return true;
  }

  // Drops the tasks that nobody has started, and waits for the others.
  void finish() {
    const int64_t started = std::min(next_.exchange(tasks_.count), tasks_.count);
    std::unique_lock lock(mutex_);
    finished_ += tasks_.count - started;
    all_finished_.wait(lock, [&] { return finished_ == tasks_.count; });
  }

 private:
  const Params p_;
  const cpu::Tasks<Params> tasks_;
  std::atomic<int64_t> next_ = 0;
  std::mutex mutex_;
  std::condition_variable all_finished_;
  int64_t finished_ = 0;
};

int threads_of(ffi::ThreadPool& pool) {
  return static_cast<int>(std::max<int64_t>(pool.num_threads(), 1));
}

template <typename Params>
ffi::Error run(ffi::ThreadPool& pool, const Params& p, cpu::Tasks<Params> tasks) {
  const auto shared = std::make_shared<SharedTasks<Params>>(p, tasks);
  for (int64_t helper = 1; helper < std::min<int64_t>(threads_of(pool), tasks.count); ++helper) {
    pool.Schedule([shared] { shared->work(); });
  }
  const bool had_memory = shared->work();
  shared->finish();
  if (had_memory) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jax_sparse_attn: out of memory");
}

ffi::Error find_kernels(std::string_view name, cpu::Kernels& kernels) {
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    if (name != "auto" && name != set.name) continue;
    kernels = set.kernels();
    return ffi::Error::Success();
  }
  return ffi::Error::InvalidArgument("jax_sparse_attn: this processor has no " + std::string(name) +
                                     " kernels");
}

// `kernel` is a member of Kernels.
template <typename Params, typename Kernel>
ffi::Error run_passes(ffi::ThreadPool& pool, const Params& p, Kernel kernel) {
  if constexpr (std::is_same_v<Kernel, cpu::TwoPasses<Params>>) {
    JSA_RETURN_IF_FAILED(run(pool, p, kernel(p, Axis::kQuery)));
    return p.only_measures ? ffi::Error::Success() : run(pool, p, kernel(p, Axis::kKey));
  } else if constexpr (std::is_same_v<Params, BackwardParams>) {
    return run(pool, p, kernel(p, threads_of(pool)));
  } else {
    return run(pool, p, kernel(p));
  }
}

// XLA's large results are fresh memory. Faulting it in by small pages can take as long as a sparse
// call's arithmetic.
void ask_for_huge_pages([[maybe_unused]] ffi::RemainingRets results) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 1 << 21;
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer buffer = **results.get<ffi::AnyBuffer>(i);
    const auto start = reinterpret_cast<uintptr_t>(buffer.untyped_data());
    const uintptr_t first = (start + kHugePage - 1) & -kHugePage;
    const uintptr_t last = (start + buffer.size_bytes()) & -kHugePage;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  }
#endif
}

// On all threads, since a gradient for each entry is as large as anything that the call touches.
ffi::Error clear(ffi::ThreadPool& pool, const ProgramReader::Sum& sum) {
  using Sum = ProgramReader::Sum;
  constexpr int64_t kChunk = 1 << 21;
  const auto one_chunk = [](const Sum& sum, int64_t task, void*) {
    const int64_t start = task * kChunk;
    std::memset(static_cast<char*>(sum.data) + start, 0, lesser(kChunk, sum.bytes - start));
  };
  return run(pool, sum, cpu::Tasks<Sum>{ceil_div(sum.bytes, kChunk), 0, one_chunk});
}

template <typename Real>
void finish_exact_sums(const ProgramReader::Sum& sum) {
  ExactSum<Real>* const entries = static_cast<ExactSum<Real>*>(sum.data);
  for (size_t i = 0; i < sum.bytes / sizeof(*entries); ++i) entries[i].finish();
}

template <typename Params, auto kKernel>
ffi::Error attend(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  AttentionAttributes attributes) {
  Params p{};
  cpu::Kernels kernels{};
  AttentionCall call(operands, results, attributes);
  JSA_RETURN_IF_FAILED(call.decode(p));
  JSA_RETURN_IF_FAILED(find_kernels(attributes.kernels, kernels));
  p.on_amx = kernels.has_amx && p.dtype == DType::kBFloat16;
  ask_for_huge_pages(results);
  for (const auto& sum : call.sums()) JSA_RETURN_IF_FAILED(clear(pool, sum));
  JSA_RETURN_IF_FAILED(run_passes(pool, p, kernels.*kKernel));
  for (const auto& sum : call.sums()) {
    if (!sum.is_exact) continue;
    p.dtype == DType::kFloat64 ? finish_exact_sums<double>(sum) : finish_exact_sums<float>(sum);
  }
  return ffi::Error::Success();
}

template <StepKind kKind>
ffi::Error step(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                StepAttributes attributes) {
  StepParams p{};
  cpu::Kernels kernels{};
  JSA_RETURN_IF_FAILED(StepCall(operands, results, attributes.forms).decode(p, kKind, attributes));
  JSA_RETURN_IF_FAILED(find_kernels(attributes.kernels, kernels));
  return run(pool, p, kernels.step(p, kKind));
}

ffi::Error transpose(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     TransposeAttributes attributes) {
  TransposeParams p{};
  JSA_RETURN_IF_FAILED(StepCall(operands, results, attributes.forms).decode(p));
  return run(pool, p, cpu::transposition(p));
}

ffi::Error select_keys(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                       ffi::RemainingRets results, SelectionAttributes attributes) {
  SelectionParams p{};
  cpu::Kernels kernels{};
  SelectionCall call(operands, results, attributes.forms);
  JSA_RETURN_IF_FAILED(call.decode(p, attributes));
  JSA_RETURN_IF_FAILED(find_kernels(attributes.kernels, kernels));
  return run(pool, p, kernels.select_keys(p));
}

ffi::Error paged(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 PagedAttributes attributes) {
  PagedParams p{};
  cpu::Kernels kernels{};
  PagedCall call(operands, results, attributes.forms);
  JSA_RETURN_IF_FAILED(call.decode(p, attributes));
  JSA_RETURN_IF_FAILED(find_kernels(attributes.kernels, kernels));
  return run(pool, p, kernels.paged(p));
}

ffi::Error packed_product(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, PackedAttributes attributes) {
  PackedParams p{};
  cpu::Kernels kernels{};
  JSA_RETURN_IF_FAILED(PackedCall(operands, results, attributes.forms).decode(p));
  JSA_RETURN_IF_FAILED(find_kernels(attributes.kernels, kernels));
  return run(pool, p, kernels.packed_product(p, threads_of(pool)));
}

template <auto kFunction, typename Attributes>
ffi::Error execute(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary given) {
  Attributes attributes{};
  JSA_RETURN_IF_FAILED(read_attributes(given, attributes));
  return kFunction(pool, operands, results, attributes);
}

template <auto kFunction, typename Attributes>
void* handler() {
  constexpr auto kExecute = execute<kFunction, Attributes>;
  XLA_FFI_DEFINE_HANDLER(
      kHandler, kExecute,
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
  return reinterpret_cast<void*>(kHandler);
}

template <typename Params, auto kKernel>
void* attention() {
  return handler<attend<Params, kKernel>, AttentionAttributes>();
}

}  // namespace

std::vector<Handler> handlers() {
  using cpu::Kernels;
  return {{"tile_forward", attention<AttentionParams, &Kernels::forward>()},
          {"tile_backward", attention<BackwardParams, &Kernels::backward>()},
          {"tile_tangent", attention<TangentParams, &Kernels::tangent>()},
          {"tile_second_order", attention<SecondOrderParams, &Kernels::second_order>()},
          {"row_forward", attention<RowParams, &Kernels::row_forward>()},
          {"row_backward", attention<RowBackwardParams, &Kernels::row_backward>()},
          {"row_tangent", attention<RowTangentParams, &Kernels::row_tangent>()},
          {"row_second_order", attention<RowSecondOrderParams, &Kernels::row_second_order>()},
          {"sddmm", handler<step<StepKind::kSddmm>, StepAttributes>()},
          {"spmm", handler<step<StepKind::kSpmm>, StepAttributes>()},
          {"softmax", handler<step<StepKind::kSoftmax>, StepAttributes>()},
          {"softmax_tangent", handler<step<StepKind::kSoftmaxTangent>, StepAttributes>()},
          {"transpose", handler<transpose, TransposeAttributes>()},
          {"select_keys", handler<select_keys, SelectionAttributes>()},
          {"paged_forward", handler<paged, PagedAttributes>()},
          {"packed_product", handler<packed_product, PackedAttributes>()}};
}

}  // namespace jsa

// The only CPU file that sees XLA: decodes a call and spreads its tasks over XLA's threads.
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "common/xla_call.h"
#include "cpu/instruction_sets.h"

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
        ceil_div(tasks_.scratch_bytes, cpu::kScratchAlignment) * cpu::kScratchAlignment;
    void* const scratch = std::aligned_alloc(cpu::kScratchAlignment, bytes);
    if (!scratch) return false;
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

template <typename Params>
ffi::Error run(ffi::ThreadPool& pool, int threads, const Params& p, cpu::Tasks<Params> tasks) {
  const auto shared = std::make_shared<SharedTasks<Params>>(p, tasks);
  for (int64_t helper = 1; helper < std::min<int64_t>(threads, tasks.count); ++helper) {
    pool.Schedule([shared] { shared->work(); });
  }
  const bool had_memory = shared->work();
  shared->finish();
  if (had_memory) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jax_sparse_attn: out of memory");
}

template <typename Params>
ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  Attributes attributes) {
  Params p{};
  if (ffi::Error error = CallDecoder(operands, results, attributes).decode(p); error.failure()) {
    return error;
  }
  const int threads = static_cast<int>(std::max<int64_t>(pool.num_threads(), 1));
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    if (attributes.kernels != "auto" && attributes.kernels != set.name) continue;
    if constexpr (std::is_same_v<Params, BackwardParams>) {
      if (p.d_key.heads != p.key.heads) break;
      return run(pool, threads, p, set.kernels().backward(p, threads));
    } else if constexpr (std::is_same_v<Params, RowBackwardParams>) {
      const ffi::Error error = run(pool, threads, p, set.kernels().row_backward(p, Axis::kQuery));
      return error.failure() ? error
                             : run(pool, threads, p, set.kernels().row_backward(p, Axis::kKey));
    } else if constexpr (std::is_same_v<Params, RowParams>) {
      return run(pool, threads, p, set.kernels().row_forward(p));
    } else {
      return run(pool, threads, p, set.kernels().forward(p));
    }
  }
  return ffi::Error::InvalidArgument("jax_sparse_attn: this processor has no " +
                                     std::string(attributes.kernels) + " kernels for the call");
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs<Attributes>();
}

XLA_FFI_DEFINE_HANDLER(kTileForward, handle<AttentionParams>, binding());
XLA_FFI_DEFINE_HANDLER(kTileBackward, handle<BackwardParams>, binding());
XLA_FFI_DEFINE_HANDLER(kRowForward, handle<RowParams>, binding());
XLA_FFI_DEFINE_HANDLER(kRowBackward, handle<RowBackwardParams>, binding());

}  // namespace

Handlers handlers() {
  return {reinterpret_cast<void*>(kTileForward), reinterpret_cast<void*>(kTileBackward),
          reinterpret_cast<void*>(kRowForward), reinterpret_cast<void*>(kRowBackward)};
}

}  // namespace jsa

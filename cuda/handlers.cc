// The only CUDA file that sees XLA: decodes a call, and launches the kernels that its route names.
#include <mutex>
#include <set>
#include <tuple>

#include "common/attention_call.h"
#include "common/handlers.h"
#include "common/packed_call.h"
#include "common/paged_call.h"
#include "common/selection_call.h"
#include "common/step_call.h"
#include "cuda/compiled.h"
#include "cuda/launchers.h"

namespace jsa {
namespace {

using cuda::gathered::Pass;

ffi::Error to_error(cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  std::string message = std::string("jax_sparse_attn: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Its kernels were built for " JSA_CUDA_ARCHS
               "; reinstall it with this GPU's architecture in JSA_CUDA_ARCHS";
  }
  return ffi::Error::Internal(message);
}

// Asked at every call, since each may run on another device.
ffi::Error describe_device(cuda::Launch& launch) {
  int device = 0;
  cudaError_t status = cudaGetDevice(&device);
  for (auto [value, attribute] :
       {std::pair{&launch.major, cudaDevAttrComputeCapabilityMajor},
        {&launch.multiprocessors, cudaDevAttrMultiProcessorCount},
        {&launch.l2_bytes, cudaDevAttrL2CacheSize},
        {&launch.most_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin}}) {
    if (status == cudaSuccess) status = cudaDeviceGetAttribute(value, attribute, device);
  }
  if (status != cudaSuccess) return to_error(status);
  if (launch.major < 8) {
    return ffi::Error(ffi::ErrorCode::kUnimplemented,
                      "jax_sparse_attn's kernels need compute capability 8.0 or newer; on this "
                      "GPU, pass backend=\"xla\"");
  }
  return ffi::Error::Success();
}

bool runs_hopper_kernels([[maybe_unused]] const cuda::Launch& launch) {
#ifdef JSA_HAS_HOPPER_KERNELS
  return launch.major == 9;
#else
  return false;
#endif
}

// The route has an answer for Hopper, and one for any other GPU or a build without wgmma kernels.
struct Route {
  std::string_view kernels, key_kernels;
  int head_size;
  std::string_view to_compile;

  static Route of(const AttentionAttributes& a, const cuda::Launch& launch) {
    if (runs_hopper_kernels(launch))
      return {a.hopper_kernels, a.hopper_key_kernels, a.hopper_head_size, a.hopper_to_compile};
    return {a.kernels, a.key_kernels, a.head_size, a.to_compile};
  }

  static Route of(const PagedAttributes& a, const cuda::Launch& launch) {
    if (runs_hopper_kernels(launch))
      return {a.hopper_kernels, {}, a.hopper_head_size, a.hopper_to_compile};
    return {a.kernels, {}, a.head_size, a.to_compile};
  }
};

// Whether the dtype has over 16 bits, or the heads are wider than the route's head size.
bool is_wide(const Problem& p, const Route& route) {
  return element_bytes(p.dtype) > 2 || greater(p.key.width, p.value.width) > route.head_size;
}

template <typename Params>
using Launcher = cudaError_t (*)(const Params&, const cuda::Launch&);

struct TileKernels {
  std::string_view name;
  bool takes_wide;
  std::tuple<Launcher<AttentionParams>, Launcher<BackwardParams>, Launcher<TangentParams>,
             Launcher<SecondOrderParams>>
      launchers;
};

constexpr TileKernels kTileKernels[] = {
#ifdef JSA_HAS_HOPPER_KERNELS
    {"wgmma",
     false,
     {cuda::hopper::forward, cuda::hopper::backward, cuda::hopper::tangent, nullptr}},
    {"general_wgmma",
     true,
     {cuda::hopper::run_general<AttentionParams>, cuda::hopper::run_general<BackwardParams>,
      cuda::hopper::run_general<TangentParams>, cuda::hopper::run_general<SecondOrderParams>}},
#endif
    {"mma", false, {cuda::mma::forward, cuda::mma::backward, cuda::mma::tangent, nullptr}},
    {"short", false, {cuda::mma::short_forward, cuda::mma::short_backward, nullptr, nullptr}},
    {"general",
     true,
     {cuda::general::run<AttentionParams>, cuda::general::run<BackwardParams>,
      cuda::general::run<TangentParams>, cuda::general::run<SecondOrderParams>}}};

ffi::Error refuse(std::string_view kernels) {
  return ffi::Error::InvalidArgument("jax_sparse_attn: the route names the kernels '" +
                                     std::string(kernels) + "', which cannot take this call");
}

ffi::Error check_padding(std::initializer_list<int> widths) {
  const auto is_padded = [](int width) { return width % 8 == 0; };
  if (std::all_of(widths.begin(), widths.end(), is_padded)) return ffi::Error::Success();
  return ffi::Error::InvalidArgument("jax_sparse_attn: rows must be padded to 8 elements");
}

cuda::Scratch scratch_of(const CallBuffers& call, int chunks) {
  return {call.workspace().untyped_data(), int64_t(call.workspace().size_bytes()),
          greater(chunks, 0)};
}

ffi::Error run_on_split_keys(const PagedParams& p, cuda::Launch launch, const Route& route,
                             const CallBuffers& call) {
  launch.scratch = scratch_of(call, 0);
  if (route.kernels == "general") return to_error(cuda::general::attend_to_pages(p, launch));
  if (is_wide(p, route)) return refuse(route.kernels);
#ifdef JSA_HAS_HOPPER_KERNELS
  if (route.kernels == "wgmma") return to_error(cuda::hopper::attend_to_pages(p, launch));
  if (route.kernels == "latent")
    return to_error(cuda::gathered::latent::attend_to_pages(p, launch));
#endif
  if (route.kernels == "decoding")
    return to_error(cuda::gathered::decoding::attend_to_pages(p, launch));
  if (route.kernels != "mma32") return refuse(route.kernels);
  return to_error(cuda::gathered::attend_to_pages(p, launch));
}

template <typename Params>
ffi::Error run_on_tiles(const Params& p, cuda::Launch launch, const Route& route,
                        const CallBuffers& call, const AttentionAttributes& attributes) {
  if (attributes.splits_keys) {
    if (!std::is_same_v<Params, AttentionParams> || p.key.addresses || p.accumulates)
      return refuse(route.kernels);
    return run_on_split_keys(PagedParams::of(p), launch, route, call);
  }
  const bool has_arrays = std::is_same_v<Params, BackwardParams> && route.kernels != "short";
  char* const start = static_cast<char*>(call.workspace().untyped_data());
  char* const arrays = start + cuda::Workspace::kCounterBytes;
  const int64_t bytes =
      has_arrays ? cuda::workspace_row(p, p.batch, 0, 0) * greater(element_bytes(p.dtype), 4) : 0;
  char* const sums = arrays + bytes * cuda::Workspace::kNumbersPerQuery;
  const int sum_columns = route.kernels == "wgmma" && !p.reproducible ? route.head_size : 0;
  if (call.workspace().size_bytes() < size_t(sums - start + bytes * sum_columns))
    return refuse(route.kernels);
  launch.workspace = {reinterpret_cast<int*>(start),
                      arrays,
                      arrays + bytes,
                      arrays + 2 * bytes,
                      reinterpret_cast<bool*>(arrays + 4 * bytes),
                      reinterpret_cast<float*>(sums)};
  for (const TileKernels& kernels : kTileKernels) {
    if (kernels.name != route.kernels || (is_wide(p, route) && !kernels.takes_wide)) continue;
    if (const auto start = std::get<Launcher<Params>>(kernels.launchers))
      return to_error(start(p, launch));
  }
  return refuse(route.kernels);
}

template <typename Params>
ffi::Error gather(Pass pass, const Params& p, const cuda::Launch& launch, const Route& route) {
  const std::string_view name = pass == Pass::kByKey ? route.key_kernels : route.kernels;
  if (is_wide(p, route) || p.scores.offsets || p.edges->any()) return refuse(name);
  if (p.gathers_queries && pass != Pass::kByKey && name != "wgmma" && name != "mma32")
    return refuse(name);
#ifdef JSA_HAS_HOPPER_KERNELS
  if (name == "wgmma") return to_error(cuda::hopper::gather(pass, p, launch));
  if (name == "latent") return to_error(cuda::gathered::latent::run(pass, p, launch));
#endif
  if (name != "mma16" && name != "mma32") return refuse(name);
  return to_error(cuda::gathered::on_mma(pass, name == "mma16" ? 16 : 32, p, launch));
}

// The row kernels round a product differently from the tensor cores, which shows in the weights of
// large logits. So for those rows, they recompute the statistics in `totals`.
cudaError_t renew_large_rows(const RowBackwardParams& backward, const cuda::Launch& launch) {
  RowParams p = backward;
  p.renews_above = cuda::kLargeLogitIn16Bits;
  p.row_max = p.log_sum = backward.totals;
  p.log_sum.data = static_cast<float*>(backward.totals.data) + 1;
  return cuda::rows::forward(p, launch, {});
}

// The backward pass as one pass by query, which adds to the keys' gradients with atomics.
ffi::Error scatter(RowBackwardParams& p, const cuda::Launch& launch, const Route& route,
                   const cuda::Scratch& scratch) {
  const cuda::gathered::KeySums layout(p);
  const int64_t bytes = layout.rows() * layout.width() * sizeof(float);
  if (scratch.bytes < bytes) return refuse(route.key_kernels);
  p.key_sums = static_cast<float*>(scratch.data);
  JSA_RETURN_IF_FAILED(to_error(cudaMemsetAsync(p.key_sums, 0, bytes, launch.stream)));
  JSA_RETURN_IF_FAILED(gather(Pass::kScatter, p, launch, route));
  return to_error(cuda::gathered::round_key_sums(p, launch));
}

template <typename Params>
ffi::Error run_on_rows(Params& p, cuda::Launch launch, const Route& route, const CallBuffers& call,
                       const AttentionAttributes& attributes) {
  constexpr int kCounterBytes = cuda::Workspace::kCounterBytes;
  const auto scratch = [&](int chunks) -> cuda::Scratch {
    const cuda::Scratch all = scratch_of(call, chunks);
    return {static_cast<char*>(all.data) + kCounterBytes, all.bytes - kCounterBytes, all.chunks};
  };
  const cuda::Scratch by_query = launch.scratch = scratch(attributes.query_chunks);
  const bool gathers = route.kernels != "rows";
  if (by_query.bytes < 0) return refuse(route.kernels);
  launch.workspace.counter = static_cast<int*>(call.workspace().untyped_data());
  if constexpr (std::is_same_v<Params, RowBackwardParams>) {
    p.keys_on_rows = route.key_kernels == "rows";
    const bool scatters = route.key_kernels == "atomics";
    const bool has_pass =
        scatters ? gathers && !p.gathers_queries
                 : p.by_key.offsets && route.kernels != "latent" && (gathers || p.keys_on_rows);
    if (!has_pass && !p.only_measures) return refuse(route.key_kernels);
    if (scatters && !p.only_measures) return scatter(p, launch, route, by_query);
    JSA_RETURN_IF_FAILED(gathers
                             ? gather(Pass::kByQuery, p, launch, route)
                             : to_error(cuda::rows::backward(Axis::kQuery, p, launch, by_query)));
    if (p.only_measures) return ffi::Error::Success();
    launch.scratch = scratch(attributes.key_chunks);
    if (!p.keys_on_rows) return gather(Pass::kByKey, p, launch, route);
    if (gathers) JSA_RETURN_IF_FAILED(to_error(renew_large_rows(p, launch)));
    return to_error(cuda::rows::backward(Axis::kKey, p, launch, launch.scratch));
  } else if constexpr (std::is_same_v<Params, RowTangentParams>) {
    return gathers ? refuse(route.kernels) : to_error(cuda::rows::tangent(p, launch, by_query));
  } else if constexpr (std::is_same_v<Params, RowSecondOrderParams>) {
    if (gathers || !(p.only_measures || p.by_key.offsets)) return refuse(route.kernels);
    JSA_RETURN_IF_FAILED(to_error(cuda::rows::second_order(Axis::kQuery, p, launch, by_query)));
    if (p.only_measures) return ffi::Error::Success();
    return to_error(
        cuda::rows::second_order(Axis::kKey, p, launch, scratch(attributes.key_chunks)));
  } else {
    return gathers ? gather(Pass::kForward, p, launch, route)
                   : to_error(cuda::rows::forward(p, launch, by_query));
  }
}

// Checks the rows' widths, and looks up what NVRTC has compiled for the call, if anything.
ffi::Error find_kernels(cuda::Launch& launch, const Problem& p, std::string_view program,
                        const Route& route) {
  launch.head_size = route.head_size;
  if (p.scores.program || !route.to_compile.empty()) {
    launch.compiled = cuda::find_compiled(program, route.to_compile);
    if (!launch.compiled) return refuse(route.to_compile);
  }
  return check_padding({p.query.width, p.value.width, p.value.pitch});
}

template <typename Params, auto kRun>
ffi::Error attend(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  AttentionAttributes attributes) {
  Params p{};
  cuda::Launch launch{stream};
  JSA_RETURN_IF_FAILED(describe_device(launch));
  const Route route = Route::of(attributes, launch);
  AttentionCall call(operands, results, attributes);
  JSA_RETURN_IF_FAILED(call.decode(p, /*on_gpu=*/true));
  JSA_RETURN_IF_FAILED(find_kernels(launch, p, attributes.program, route));
  for (const auto& sum : call.sums())
    JSA_RETURN_IF_FAILED(to_error(cudaMemsetAsync(sum.data, 0, sum.bytes, stream)));
  JSA_RETURN_IF_FAILED(kRun(p, launch, route, call, attributes));
  for (const auto& sum : call.sums()) {
    if (sum.is_exact)
      JSA_RETURN_IF_FAILED(
          to_error(cuda::finish_exact_sums({sum.data, sum.bytes}, p.dtype, launch)));
  }
  return ffi::Error::Success();
}

ffi::Error attend_to_pages(cudaStream_t stream, ffi::RemainingArgs operands,
                           ffi::RemainingRets results, PagedAttributes attributes) {
  PagedParams p{};
  cuda::Launch launch{stream};
  JSA_RETURN_IF_FAILED(describe_device(launch));
  const Route route = Route::of(attributes, launch);
  PagedCall call(operands, results, attributes.forms);
  JSA_RETURN_IF_FAILED(call.decode(p, attributes, /*on_gpu=*/true));
  JSA_RETURN_IF_FAILED(find_kernels(launch, p, attributes.program, route));
  return run_on_split_keys(p, launch, route, call);
}

template <StepKind kKind>
ffi::Error step(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                StepAttributes attributes) {
  StepParams p{};
  cuda::Launch launch{stream};
  StepCall call(operands, results, attributes.forms);
  JSA_RETURN_IF_FAILED(call.decode(p, kKind, attributes));
  JSA_RETURN_IF_FAILED(describe_device(launch));
  if (kKind == StepKind::kSoftmax) return to_error(cuda::rows::softmax(p, launch));
  if (kKind == StepKind::kSoftmaxTangent) return to_error(cuda::rows::softmax_tangent(p, launch));

  JSA_RETURN_IF_FAILED(check_padding({p.second.width}));
  constexpr bool kSddmm = kKind == StepKind::kSddmm;
  if (element_bytes(p.dtype) == 2 && p.lists.have_runs()) {
    return to_error((kSddmm ? cuda::blocks::sddmm : cuda::blocks::spmm)(p, launch));
  }
  const auto on_rows = kSddmm ? cuda::rows::sddmm : cuda::rows::spmm;
  return to_error(on_rows(p, launch, scratch_of(call, attributes.chunks)));
}

ffi::Error transpose(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     TransposeAttributes attributes) {
  TransposeParams p{};
  StepCall call(operands, results, attributes.forms);
  JSA_RETURN_IF_FAILED(call.decode(p));
  cuda::Launch launch{stream};
  JSA_RETURN_IF_FAILED(describe_device(launch));
  const cuda::Scratch scratch = scratch_of(call, 0);
  return to_error(cuda::rows::transpose(p, launch, scratch.data, scratch.bytes));
}

ffi::Error select_keys(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       SelectionAttributes attributes) {
  SelectionParams p{};
  cuda::Launch launch{stream};
  SelectionCall call(operands, results, attributes.forms);
  JSA_RETURN_IF_FAILED(call.decode(p, attributes));
  JSA_RETURN_IF_FAILED(check_padding({p.key.width}));
  JSA_RETURN_IF_FAILED(describe_device(launch));
  launch.scratch = scratch_of(call, 0);
#ifdef JSA_HAS_HOPPER_KERNELS
  if (runs_hopper_kernels(launch) && attributes.kernels != "mma")
    return to_error(cuda::selection::select_keys(p, cuda::hopper::rank_keys, launch));
#endif
  return to_error(cuda::selection::select_keys(p, cuda::selection::rank_keys, launch));
}

ffi::Error packed_product(cudaStream_t stream, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, PackedAttributes attributes) {
  PackedParams p{};
  cuda::Launch launch{stream};
  JSA_RETURN_IF_FAILED(PackedCall(operands, results, attributes.forms).decode(p));
  JSA_RETURN_IF_FAILED(check_padding({p.columns}));
  JSA_RETURN_IF_FAILED(describe_device(launch));
  return to_error(cuda::packed::product(p, launch));
}

// CUDA loads a kernel lazily at its first launch, which can wait for running kernels. That
// deadlocks beside a collective that waits for this call. So kernels are loaded in the `prepare`
// stage, which XLA runs before it starts a program.
template <typename... Params>
ffi::Error load_kernels(int32_t device) {
  static std::mutex mutex;
  static std::set<int32_t> done;
  // The mutex is not held while loading, which may wait for another device's thread to get here.
  if (std::lock_guard lock(mutex); done.count(device)) return ffi::Error::Success();
  JSA_RETURN_IF_FAILED(to_error(cudaSetDevice(device)));
  // Asking for a kernel's attributes loads it. Errors are ignored, since some kernels are for other
  // architectures; one that is needed and missing fails at its launch.
  cudaFuncAttributes unused;
  for (const auto* kernels : {&cuda::kernels_of<Params>()...}) {
    for (const void* kernel : *kernels) cudaFuncGetAttributes(&unused, kernel);
  }
  cudaGetLastError();
  if constexpr ((std::is_same_v<Params, TransposeParams> || ...)) {
    JSA_RETURN_IF_FAILED(to_error(cuda::rows::load_sort()));
  }
  std::lock_guard lock(mutex);
  done.insert(device);
  return ffi::Error::Success();
}

template <typename Attributes, typename... Params>
ffi::Error prepare(int32_t device, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary given) {
  if constexpr (std::is_same_v<Attributes, AttentionAttributes> ||
                std::is_same_v<Attributes, PagedAttributes>) {
    Attributes attributes{};
    JSA_RETURN_IF_FAILED(read_attributes(given, attributes));
    if (!attributes.to_compile.empty()) {
      cuda::Launch launch{};
      JSA_RETURN_IF_FAILED(to_error(cudaSetDevice(device)));
      JSA_RETURN_IF_FAILED(describe_device(launch));
      const std::string problem =
          cuda::load_compiled(attributes.program, Route::of(attributes, launch).to_compile);
      if (!problem.empty()) return ffi::Error::Internal("jax_sparse_attn: " + problem);
    }
  }
  return load_kernels<Params...>(device);
}

template <auto kFunction, typename Attributes>
ffi::Error execute(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary given) {
  Attributes attributes{};
  JSA_RETURN_IF_FAILED(read_attributes(given, attributes));
  return kFunction(stream, operands, results, attributes);
}

// `Params` are the parameter types of all kernels that `kFunction` may launch.
template <auto kFunction, typename Attributes, typename... Params>
Handler handler(const char* name) {
  constexpr auto kRun = execute<kFunction, Attributes>;
  constexpr auto kLoad = prepare<Attributes, Params...>;
  XLA_FFI_DEFINE_HANDLER(kExecute, kRun,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::PlatformStream<cudaStream_t>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs(),
                         {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_DEFINE_HANDLER(
      kPrepare, kLoad,
      ffi::Ffi::BindPrepare().Ctx<ffi::DeviceOrdinal>().RemainingArgs().RemainingRets().Attrs(),
      {ffi::Traits::kCmdBufferCompatible});
  return {name, reinterpret_cast<void*>(kExecute), reinterpret_cast<void*>(kPrepare)};
}

template <typename Params, typename... More>
Handler tile_handler(const char* name) {
  return handler<attend<Params, run_on_tiles<Params>>, AttentionAttributes, Params, More...>(name);
}

template <typename Params, typename... More>
Handler row_handler(const char* name) {
  return handler<attend<Params, run_on_rows<Params>>, AttentionAttributes, Params, More...>(name);
}

template <StepKind kKind>
Handler step_handler(const char* name) {
  return handler<step<kKind>, StepAttributes, StepParams>(name);
}

}  // namespace

std::vector<Handler> handlers() {
  return {tile_handler<AttentionParams, PagedParams>("tile_forward"),
          tile_handler<BackwardParams, cuda::ExactSums>("tile_backward"),
          tile_handler<TangentParams>("tile_tangent"),
          tile_handler<SecondOrderParams, cuda::ExactSums>("tile_second_order"),
          row_handler<RowParams>("row_forward"),
          row_handler<RowTangentParams>("row_tangent"),
          row_handler<RowSecondOrderParams, cuda::ExactSums>("row_second_order"),
          row_handler<RowBackwardParams, RowParams, cuda::ExactSums>("row_backward"),
          handler<attend_to_pages, PagedAttributes, PagedParams>("paged_forward"),
          handler<select_keys, SelectionAttributes, SelectionParams>("select_keys"),
          step_handler<StepKind::kSddmm>("sddmm"),
          step_handler<StepKind::kSpmm>("spmm"),
          step_handler<StepKind::kSoftmax>("softmax"),
          step_handler<StepKind::kSoftmaxTangent>("softmax_tangent"),
          handler<transpose, TransposeAttributes, TransposeParams>("transpose"),
          handler<packed_product, PackedAttributes, PackedParams>("packed_product")};
}

}  // namespace jsa

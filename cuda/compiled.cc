#include "cuda/compiled.h"

#include <cuda.h>

#include <map>
#include <mutex>
#include <tuple>

namespace jsa::cuda {
namespace {

Compiler compile = nullptr;

// By device, program and kernels. Modules stay loaded: a captured CUDA graph may hold their
// kernels.
using Key = std::tuple<int, std::string, std::string>;
std::map<Key, CompiledKernels> loaded;
std::mutex mutex;

Key key_of(std::string_view program, std::string_view kernels) {
  int device = 0;
  cudaGetDevice(&device);
  return {device, std::string(program), std::string(kernels)};
}

// The driver and runtime APIs number their errors alike.
template <typename Function, typename... Arguments>
cudaError_t call(Function function, Arguments... arguments) {
  return function ? cudaError_t(function(arguments...)) : cudaErrorInsufficientDriver;
}

cudaError_t load(const Image& image, void*& kernel) {
  static const auto load_module = JSA_DRIVER_FUNCTION(cuModuleLoadData);
  static const auto get_function = JSA_DRIVER_FUNCTION(cuModuleGetFunction);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  JSA_RETURN_IF_ERROR(call(load_module, &module, image.binary.c_str()));
  JSA_RETURN_IF_ERROR(call(get_function, &function, module, image.name.c_str()));
  kernel = function;
  return cudaSuccess;
}

}  // namespace

void set_compiler(Compiler compiler) { compile = compiler; }

std::string load_compiled(std::string_view program, std::string_view kernels) {
  if (find_compiled(program, kernels)) return {};
  const Key key = key_of(program, kernels);
  int major = 0, minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, std::get<0>(key));
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, std::get<0>(key));
  // The mutex is not held here: compiling takes the GIL, and loading may wait for another device's
  // thread.
  CompiledKernels functions{};
  try {
    const std::vector<Image> images = compile(program, kernels, 10 * major + minor);
    for (size_t slot = 0; slot < images.size() && slot < functions.size(); ++slot) {
      if (images[slot].name.empty()) continue;
      if (const cudaError_t status = load(images[slot], functions[slot]); status != cudaSuccess)
        return std::string("loading a kernel from NVRTC: ") + cudaGetErrorString(status);
    }
  } catch (const std::exception& error) {
    return error.what();
  }
  std::lock_guard lock(mutex);
  loaded.emplace(key, functions);
  return {};
}

const CompiledKernels* find_compiled(std::string_view program, std::string_view kernels) {
  const Key key = key_of(program, kernels);
  std::lock_guard lock(mutex);
  const auto found = loaded.find(key);
  return found == loaded.end() ? nullptr : &found->second;
}

cudaError_t start_compiled(Slot slot, dim3 blocks, int threads, int shared_bytes,
                           const Launch& launch, void** arguments) {
  static const auto set_attribute = JSA_DRIVER_FUNCTION(cuFuncSetAttribute);
  static const auto launch_kernel = JSA_DRIVER_FUNCTION(cuLaunchKernel);
  const auto function = static_cast<CUfunction>((*launch.compiled)[static_cast<int>(slot)]);
  if (!function) return cudaErrorInvalidDeviceFunction;
  if (shared_bytes > 0) {
    JSA_RETURN_IF_ERROR(call(set_attribute, function,
                             CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                             launch.shared_limit(shared_bytes)));
  }
  return call(launch_kernel, function, blocks.x, blocks.y, blocks.z, threads, 1, 1, shared_bytes,
              launch.stream, arguments, nullptr);
}

}  // namespace jsa::cuda

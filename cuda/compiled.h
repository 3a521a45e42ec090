// Loads the kernels that NVRTC compiles for a call. Python compiles and caches them.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/launch.h"

namespace jsa::cuda {

// A module, and its kernel's name. Both are empty for a Slot that the call does not use.
struct Image {
  std::string binary, name;
};

// Takes an encoded program, the kernels that the call names, and a compute capability such as 90.
// Returns an Image for each Slot, or throws.
using Compiler = std::vector<Image> (*)(std::string_view program, std::string_view kernels,
                                        int capability);
void set_compiler(Compiler compiler);

// Loads the kernels onto the current device, once. Returns an error message, empty on success.
std::string load_compiled(std::string_view program, std::string_view kernels);

// Null unless the kernels have been loaded onto the current device.
const CompiledKernels* find_compiled(std::string_view program, std::string_view kernels);

}  // namespace jsa::cuda

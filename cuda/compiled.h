// The kernels that NVRTC compiles for a score program. Python compiles them, and keeps them on
// disk.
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

// Takes a program's words, the kernels that the call names, and a compute capability such as 90.
// Returns an Image for each Slot, or throws.
using Compiler = std::vector<Image> (*)(std::string_view program, std::string_view kernels,
                                        int capability);
void set_compiler(Compiler compiler);

// Onto the current device, unless they are there. Returns what went wrong, or nothing.
std::string load_compiled(std::string_view program, std::string_view kernels);

// Null unless they have been loaded onto the current device.
const CompiledKernels* find_compiled(std::string_view program, std::string_view kernels);

}  // namespace jsa::cuda

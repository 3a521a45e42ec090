// The XLA FFI handlers that each compiled module defines.
#pragma once

#include <vector>

namespace jsa {

struct Handler {
  const char* name;
  void* execute;
  void* prepare = nullptr;
};

std::vector<Handler> handlers();

}  // namespace jsa

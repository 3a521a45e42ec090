// What both Python modules export.
#pragma once

#include <nanobind/nanobind.h>

#include "common/handlers.h"

namespace jsa {

inline void export_handlers(nanobind::module_& module) {
  module.def("handlers", [] {
    nanobind::dict targets;
    targets["jsa_tile_forward_v1"] = nanobind::capsule(handlers().tile_forward);
    targets["jsa_tile_backward_v1"] = nanobind::capsule(handlers().tile_backward);
    targets["jsa_row_forward_v1"] = nanobind::capsule(handlers().row_forward);
    targets["jsa_row_backward_v1"] = nanobind::capsule(handlers().row_backward);
    return targets;
  });
}

}  // namespace jsa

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
    targets["jsa_sddmm_v1"] = nanobind::capsule(handlers().sddmm);
    targets["jsa_spmm_v1"] = nanobind::capsule(handlers().spmm);
    targets["jsa_softmax_v1"] = nanobind::capsule(handlers().softmax);
    targets["jsa_softmax_tangent_v1"] = nanobind::capsule(handlers().softmax_tangent);
    targets["jsa_transpose_v1"] = nanobind::capsule(handlers().transpose);
    targets["jsa_packed_product_v1"] = nanobind::capsule(handlers().packed_product);
    if (handlers().tile_tangent)
      targets["jsa_tile_tangent_v1"] = nanobind::capsule(handlers().tile_tangent);
    return targets;
  });
}

}  // namespace jsa

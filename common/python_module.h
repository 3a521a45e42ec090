// What both Python modules export.
#pragma once

#include <nanobind/nanobind.h>

#include "common/handlers.h"

namespace jsa {

inline void export_handlers(nanobind::module_& module) {
  module.def("handlers", [] {
    nanobind::dict targets;
    for (const Handler& handler : handlers()) {
      nanobind::dict stages;
      stages["execute"] = nanobind::capsule(handler.execute);
      if (handler.prepare) stages["prepare"] = nanobind::capsule(handler.prepare);
      targets[handler.name] = stages;
    }
    return targets;
  });
}

}  // namespace jsa

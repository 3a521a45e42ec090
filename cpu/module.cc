#include "common/python_module.h"
#include "cpu/instruction_sets.h"

NB_MODULE(_cpu, module) {
  jsa::export_handlers(module);
  module.def("instruction_sets", [] {
    nanobind::list names;
    for (const auto& set : jsa::cpu::instruction_sets()) {
      names.append(nanobind::str(set.name.data(), set.name.size()));
    }
    return names;
  });
}

#include "common/program.h"
#include "common/python_module.h"
#include "cpu/instruction_sets.h"

NB_MODULE(_cpu, module) {
  jsa::export_handlers(module);
#define JSA_NAME(name, takes, result) #name " "
  module.attr("operations") = JSA_SPECIAL_OPERATIONS(JSA_NAME) JSA_OPERATIONS(JSA_NAME);
  module.def("instruction_sets", [] {
    nanobind::list names;
    for (const auto& set : jsa::cpu::instruction_sets()) {
      names.append(nanobind::str(set.name.data(), set.name.size()));
    }
    return names;
  });
}

#include "common/python_module.h"

NB_MODULE(_cuda, module) {
  jsa::export_handlers(module);
  module.attr("architectures") = JSA_CUDA_ARCHS;
}

#include "common/python_module.h"
#include "cuda/compiled.h"

namespace {

namespace nb = nanobind;

// XLA calls this from any of its threads.
std::vector<jsa::cuda::Image> compile(std::string_view program, std::string_view kernels,
                                      int capability) {
  nb::gil_scoped_acquire python;
  const nb::object compiled =
      nb::module_::import_("jax_sparse_attn._backends.compiled.kernel_images")
          .attr("images")(nb::bytes(program.data(), program.size()),
                          nb::str(kernels.data(), kernels.size()), capability);
  std::vector<jsa::cuda::Image> images;
  for (const nb::handle image : compiled) {
    const auto binary = nb::cast<nb::bytes>(image[0]), name = nb::cast<nb::bytes>(image[1]);
    images.push_back({{binary.c_str(), binary.size()}, name.c_str()});
  }
  return images;
}

}  // namespace

NB_MODULE(_cuda, module) {
  jsa::export_handlers(module);
  jsa::cuda::set_compiler(compile);
  module.attr("architectures") = JSA_CUDA_ARCHS;
}

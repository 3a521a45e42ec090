#include "cuda/gathered/decode.cuh"

#include "cuda/gathered/paged_launch.cuh"

namespace jsa::cuda::gathered::decoding {
namespace {

template <typename T, PageType kType>
cudaError_t launch_with(const PagedParams& p, const Launch& launch) {
  const auto start = [&](auto config) {
    using C = decltype(config);
    return start_on_split_keys(kListed<decode_kernel<C>>, {kRows, 32, 0, C::kBlocks}, p, launch);
  };
  if (launch.head_size == 64) return start(Config<T, kType, 64>{});
  return launch.head_size == 128 ? start(Config<T, kType, 128>{}) : cudaErrorInvalidValue;
}

}  // namespace

cudaError_t attend_to_pages(const PagedParams& p, const Launch& launch) {
  const PageType type = p.key_pages.type;
  const bool has_vectors = (p.key.width | p.value.width | p.value.pitch) % 16 == 0;
  if (type == PageType::kAsQuery || p.value_pages.type != type || !has_vectors)
    return cudaErrorInvalidValue;
  const auto with_type = [&](auto element) {
    using T = decltype(element);
    return type == PageType::kFloat8 ? launch_with<T, PageType::kFloat8>(p, launch)
                                     : launch_with<T, PageType::kInt8>(p, launch);
  };
  return p.dtype == DType::kFloat16 ? with_type(__half{}) : with_type(__nv_bfloat16{});
}

}  // namespace jsa::cuda::gathered::decoding

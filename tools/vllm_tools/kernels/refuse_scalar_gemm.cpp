// On AVX2, Debian's oneDNN gives float32 matmuls to "gemm:jit:f32", which in that build runs a scalar loop at a tenth
// of torch's speed. The linker's --wrap sends vLLM's requests through here. Refused, vLLM says so and uses torch.

#include <string_view>

#include <oneapi/dnnl/dnnl.h>

extern "C" decltype(dnnl_matmul_primitive_desc_create) __real_dnnl_matmul_primitive_desc_create;

extern "C" dnnl_status_t __wrap_dnnl_matmul_primitive_desc_create(
    dnnl_primitive_desc_t* result, dnnl_engine_t engine, const_dnnl_memory_desc_t source,
    const_dnnl_memory_desc_t weights, const_dnnl_memory_desc_t bias, const_dnnl_memory_desc_t destination,
    const_dnnl_primitive_attr_t attributes) {
  const dnnl_status_t status =
      __real_dnnl_matmul_primitive_desc_create(result, engine, source, weights, bias, destination, attributes);
  if (status != dnnl_success) return status;
  const char* chosen = "";
  dnnl_primitive_desc_query(*result, dnnl_query_impl_info_str, 0, &chosen);
  if (std::string_view(chosen) != "gemm:jit:f32") return status;
  dnnl_primitive_desc_destroy(*result);
  *result = nullptr;
  return dnnl_unimplemented;
}

// oneDNN gives float32 matmuls on AVX2 to "gemm:jit:f32", and bfloat16 ones on AVX-512 without BF16 to "gemm:jit:bf16".
// In Debian's build both run a scalar loop, 10 to 90 times slower than torch. The linker's --wrap sends vLLM's requests
// through here. Refused, vLLM says so and uses torch.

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
  // vLLM leaves the weights' layout open when it loads a layer, and can turn to torch only then.
  dnnl_format_kind_t layout = dnnl_format_kind_undef;
  dnnl_memory_desc_query(weights, dnnl_query_format_kind, &layout);
  if (layout != dnnl_format_kind_any) return status;
  const char* name = "";
  dnnl_primitive_desc_query(*result, dnnl_query_impl_info_str, 0, &name);
  const std::string_view chosen(name);
  if (chosen != "gemm:jit:f32" && chosen != "gemm:jit:bf16") return status;
  dnnl_primitive_desc_destroy(*result);
  *result = nullptr;
  return dnnl_unimplemented;
}

# The CPU half of the installed torch. PyPI's torch is a CUDA build, and its own CMake files demand a CUDA toolkit.
add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE
  "${TORCH_INSTALL_PREFIX}/include"
  "${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include")
target_link_libraries(torch INTERFACE
  "${TORCH_INSTALL_PREFIX}/lib/libtorch_cpu.so"
  "${TORCH_INSTALL_PREFIX}/lib/libc10.so")
set(TORCH_LIBRARIES torch)

# Nearly every source file includes all of torch. Parse it once per extension, after vLLM has defined them.
function(precompile_torch_headers)
  foreach(extension _C _C_AVX2 _C_AVX512)
    if(TARGET ${extension})
      target_precompile_headers(${extension} PRIVATE <torch/all.h>)
      target_compile_options(${extension} PRIVATE -fpch-preprocess)
    endif()
  endforeach()
endfunction()
cmake_language(DEFER CALL precompile_torch_headers)

# Stands in for oneDNN's CMakeLists.txt, so that vLLM links Debian's prebuilt library instead of compiling its own.
file(GLOB library "${CMAKE_CURRENT_LIST_DIR}/lib/libdnnl.so.*")
add_library(dnnl STATIC "${Torch_DIR}/refuse_scalar_gemm.cpp")
set_target_properties(dnnl PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(dnnl PRIVATE "${CMAKE_CURRENT_LIST_DIR}/include")
target_link_libraries(dnnl INTERFACE "${library}" "-Wl,--wrap=dnnl_matmul_primitive_desc_create")
set(oneDNN_SOURCE_DIR "${CMAKE_CURRENT_LIST_DIR}" CACHE INTERNAL "")
set(oneDNN_BINARY_DIR "${CMAKE_CURRENT_LIST_DIR}" CACHE INTERNAL "")

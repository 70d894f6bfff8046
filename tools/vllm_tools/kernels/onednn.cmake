# Stands in for oneDNN's CMakeLists.txt, so that vLLM links Debian's prebuilt library instead of compiling its own.
file(GLOB library "${CMAKE_CURRENT_LIST_DIR}/lib/libdnnl.so.*")
add_library(dnnl SHARED IMPORTED GLOBAL)
set_target_properties(dnnl PROPERTIES IMPORTED_LOCATION "${library}")
set(oneDNN_SOURCE_DIR "${CMAKE_CURRENT_LIST_DIR}" CACHE INTERNAL "")
set(oneDNN_BINARY_DIR "${CMAKE_CURRENT_LIST_DIR}" CACHE INTERNAL "")

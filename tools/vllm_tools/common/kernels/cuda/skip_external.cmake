# Each file in cmake/external_projects/ clones a project from GitHub. Their extensions stay as they were released.
# This is a macro, so that an included file still sets its variables in the scope of the caller.
macro(include name)
  if(NOT "${name}" MATCHES "cmake/external_projects/")
    _include("${name}" ${ARGN})
  endif()
endmacro()

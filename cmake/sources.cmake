# Reads the description of sources and flags that pip and the first call use too.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
get_filename_component(PRECISE_ROOT "${CMAKE_CURRENT_LIST_DIR}/.." ABSOLUTE)
set(PRECISE_CSRC "${PRECISE_ROOT}/csrc")

# The folder of this Python's torch, if it has one.
execute_process(
  COMMAND "${Python3_EXECUTABLE}" -c
          "from importlib.util import find_spec; print(*find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE PRECISE_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)

# Sets PRECISE_UNITS, PRECISE_CXX_FLAGS and PRECISE_NVCC_FLAGS. `kernels` is "cpu" or "cuda".
macro(precise_describe_sources kernels)
  set(_script "${PRECISE_ROOT}/python/precise/_build/sources.py")
  # Configure again when the description changes, or a file comes or goes.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${_script}")
  file(GLOB_RECURSE _files CONFIGURE_DEPENDS "${PRECISE_CSRC}/*")
  execute_process(
    COMMAND "${Python3_EXECUTABLE}" "${_script}" "${CMAKE_CURRENT_BINARY_DIR}/units" ${kernels}
    OUTPUT_FILE "${CMAKE_CURRENT_BINARY_DIR}/described.cmake" COMMAND_ERROR_IS_FATAL ANY)
  include("${CMAKE_CURRENT_BINARY_DIR}/described.cmake")
endmacro()

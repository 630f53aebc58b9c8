# The ops as a library for libtorch programs. docs/architecture.md shows its use.
cmake_minimum_required(VERSION 3.24)
project(precise CXX)

include(cmake/sources.cmake)
# A libtorch named in CMAKE_PREFIX_PATH goes before Python's torch.
find_package(Torch 2.11 REQUIRED HINTS "${PRECISE_TORCH_ROOT}")

if(TARGET torch_cuda)
  enable_language(CUDA)  # Torch's package has added the flags for TORCH_CUDA_ARCH_LIST
  precise_describe_sources(cuda)
else()
  precise_describe_sources(cpu)
endif()

add_library(precise SHARED ${PRECISE_UNITS})
add_library(precise::precise ALIAS precise)
set_target_properties(precise PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Shared)
# Torch's package names the standard that its headers need, but does not pass it on.
get_target_property(torch_standard torch CXX_STANDARD)
target_compile_features(precise PUBLIC cxx_std_${torch_standard})
set_target_properties(precise PROPERTIES CUDA_STANDARD ${torch_standard})
target_include_directories(precise PUBLIC "${PRECISE_CSRC}")
target_link_libraries(precise PUBLIC ${TORCH_LIBRARIES})
target_compile_options(
  precise PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${PRECISE_CXX_FLAGS}>"
                  "$<$<COMPILE_LANGUAGE:CUDA>:${PRECISE_NVCC_FLAGS}>")

if(PROJECT_IS_TOP_LEVEL AND EXISTS "${PROJECT_SOURCE_DIR}/examples/libtorch/main.cpp")
  enable_testing()
  add_executable(libtorch_example examples/libtorch/main.cpp)
  target_link_libraries(libtorch_example PRIVATE precise::precise)
  add_test(libtorch_example libtorch_example)
endif()

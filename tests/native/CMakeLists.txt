# The kernels under AddressSanitizer and UBSan: the CPU ones as they are, the CUDA ones emulated.
# This needs torch's header-only types, but neither libtorch nor nvcc.
cmake_minimum_required(VERSION 3.24)
project(precise_native_tests CXX)
enable_testing()

include(../../cmake/sources.cmake)
precise_describe_sources(cuda)
file(GLOB cuda_kernels ${PRECISE_CSRC}/ops/*/cuda.cu)
set_source_files_properties(${cuda_kernels} PROPERTIES LANGUAGE CXX)
list(FILTER PRECISE_UNITS INCLUDE REGEX "/cpu_[^/]*$")

set(CMAKE_CXX_STANDARD 17)
set(emulator ${CMAKE_CURRENT_SOURCE_DIR}/../emulator)
include_directories(${emulator} ${emulator}/include ${PRECISE_CSRC})
include_directories(SYSTEM ${PRECISE_TORCH_ROOT}/include)
add_compile_options(${PRECISE_CXX_FLAGS} -O1 -g1 -Werror -Wno-unknown-pragmas)

add_executable(emulator_test emulator_test.cpp ${emulator}/emulator.cpp)
add_test(emulator_test emulator_test)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_library(kernels STATIC backends.cpp ${emulator}/emulator.cpp ${cuda_kernels} ${PRECISE_UNITS})
target_compile_options(kernels PUBLIC ${sanitizers})
target_link_options(kernels PUBLIC ${sanitizers})

foreach(name bounds_test offsets_test same_bits_test)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} kernels)
  add_test(${name} ${name})
endforeach()

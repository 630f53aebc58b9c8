# The kernels under AddressSanitizer and UBSan: the CPU ones as they are, the CUDA ones emulated.
# This needs torch's header-only types, but neither libtorch nor nvcc.
cmake_minimum_required(VERSION 3.24)
project(precise_native_tests CXX)
enable_testing()

set(MUTANTS "" CACHE PATH "Changed CUDA sources from tools/mutants, which are then tested alone")

include(../../cmake/sources.cmake)
precise_describe_sources(cuda)
set(cuda_units ${PRECISE_UNITS})
set(cpu_units ${PRECISE_UNITS})
list(FILTER cuda_units INCLUDE REGEX "\\.cu$")
list(FILTER cpu_units INCLUDE REGEX "/cpu_[^/]*$")
set_source_files_properties(${cuda_units} PROPERTIES LANGUAGE CXX)

set(CMAKE_CXX_STANDARD 17)
set(emulator ${CMAKE_CURRENT_SOURCE_DIR}/../emulator)
include_directories(${MUTANTS} ${emulator} ${emulator}/include ${PRECISE_CSRC})
include_directories(SYSTEM ${PRECISE_TORCH_ROOT}/include)
add_compile_options(${PRECISE_CXX_FLAGS} -Og -g1 -Werror -Wno-unknown-pragmas)

# Every op that has kernels needs a test of its name.
if(MUTANTS)
  file(GLOB kernel_files ${PRECISE_CSRC}/ops/*/cuda.cu)
  set(cpu_units "")
  add_compile_options(-w -g0 -DPRECISE_CUDA_ONLY)
else()
  file(GLOB kernel_files ${PRECISE_CSRC}/ops/*/cuda.cu ${PRECISE_CSRC}/ops/*/cpu_kernel.h)
endif()
list(TRANSFORM kernel_files REPLACE ".*/([^/]*)/[^/]*$" "\\1_test" OUTPUT_VARIABLE tests)
list(REMOVE_DUPLICATES tests)

add_executable(emulator_test emulator_test.cpp ${emulator}/emulator.cpp)
add_test(emulator_test emulator_test)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_library(kernels STATIC runtime.cpp ${emulator}/emulator.cpp ${cuda_units} ${cpu_units})
# The checks that are left out would make the unrolled kernels several times slower to compile.
target_compile_options(
  kernels PUBLIC ${sanitizers} -fno-sanitize=null,object-size,pointer-overflow,vptr
                 -fno-sanitize-address-use-after-scope)
target_link_options(kernels PUBLIC ${sanitizers})

foreach(name ${tests})
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} kernels)
  add_test(${name} ${name})
endforeach()

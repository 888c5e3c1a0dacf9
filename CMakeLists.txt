cmake_minimum_required(VERSION 3.18...3.31)
project(forerun LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Results must not depend on where the compiler chooses to fuse a multiply and an add.
set(exact_options -ffp-contract=off -fno-math-errno -Wall -Wextra)

option(FORERUN_WERROR "Make warnings errors" OFF)
if(FORERUN_WERROR)
  list(APPEND exact_options -Werror)
endif()

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/bindings.cpp csrc/cpu.cpp csrc/draw.cpp csrc/experts.cpp csrc/kv_cache.cpp
  csrc/matrix.cpp csrc/placement.cpp csrc/pool.cpp csrc/preprocess.cpp csrc/products.cpp
  csrc/program.cpp csrc/recurrent_cache.cpp csrc/region.cpp)
target_compile_options(_native PRIVATE ${exact_options})
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_kernels name)
  add_library(kernels_${name} OBJECT csrc/kernels/table.cpp)
  target_compile_options(kernels_${name} PRIVATE ${exact_options} ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_native PRIVATE FORERUN_X86)
  add_kernels(avx2 -DFORERUN_AVX2 -mavx2 -mfma -mf16c -mtune=haswell)
  # GCC 12 warns about the undefined vectors in its own intrinsics.
  set(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl
      $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_kernels(avx512bw -DFORERUN_AVX512BW ${avx512})
  add_kernels(avx512 -DFORERUN_AVX512 ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(_native PRIVATE FORERUN_ARM)
  add_kernels(neon -DFORERUN_NEON -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION forerun/backends/cpu)

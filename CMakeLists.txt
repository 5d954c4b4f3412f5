cmake_minimum_required(VERSION 3.18...3.30)
project(quantkit LANGUAGES NONE)

# The CUDA kernels ship as sources: they are compiled on first use, for the card at hand.
install(DIRECTORY kernels/cuda/ DESTINATION quantkit/backends/cuda/kernels)

# With no compiler, or no Python headers, the package installs without its kernels and says why when it runs.
# A compiler that fails on our code is an error.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
  if(NOT Python_Development.Module_FOUND)
    set(missing "Python's development headers were not found")
  endif()
else()
  set(missing "no C++ compiler was found")
endif()
if(missing)
  if("$ENV{QUANTKIT_REQUIRE_NATIVE}" STREQUAL "1")
    message(FATAL_ERROR "QUANTKIT_REQUIRE_NATIVE is set, but ${missing}.")
  endif()
  message(WARNING "Installing quantkit without its native kernels: ${missing}.")
  file(WRITE "${PROJECT_BINARY_DIR}/not_built.txt" "${missing}")
  install(FILES "${PROJECT_BINARY_DIR}/not_built.txt" DESTINATION quantkit/backends/native)
  return()
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
if(NOT nanobind_DIR)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

add_library(kernels STATIC
  kernels/drivers/attention.cpp
  kernels/drivers/cached_matmul.cpp
  kernels/drivers/conv.cpp
  kernels/drivers/cross_attention.cpp
  kernels/drivers/delta_net.cpp
  kernels/drivers/depthwise.cpp
  kernels/drivers/experts.cpp
  kernels/drivers/group_norm.cpp
  kernels/drivers/image_inputs.cpp
  kernels/drivers/images.cpp
  kernels/drivers/linear.cpp
  kernels/drivers/logits.cpp
  kernels/drivers/matrix.cpp
  kernels/drivers/packing.cpp
  kernels/drivers/patches.cpp
  kernels/drivers/pixel_codes.cpp
  kernels/drivers/rows.cpp
  kernels/drivers/weight_quantization.cpp
  kernels/drivers/weights.cpp
  kernels/drivers/window.cpp
  kernels/isa/cpu.cpp
  kernels/isa/dispatch.cpp
  kernels/runtime/engine.cpp
  kernels/runtime/error.cpp
  kernels/runtime/memory.cpp
  kernels/runtime/pool.cpp
  kernels/runtime/tensor.cpp
)
target_include_directories(kernels PUBLIC kernels)
target_link_libraries(kernels PUBLIC Threads::Threads)
# Inputs must round exactly as the reference's do, so the compiler may not fuse a product with a sum.
if(MSVC)
  target_compile_options(kernels PRIVATE /fp:precise)
else()
  target_compile_options(kernels PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)
  # GCC 12 warns falsely of the undefined vectors in its own AVX-512 headers.
  target_compile_options(kernels PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
endif()

set(QUANTKIT_SANITIZE "" CACHE STRING "The sanitizers to build the kernels with, as in address,undefined")
if(QUANTKIT_SANITIZE)
  target_compile_definitions(kernels PRIVATE QK_EXACT_ALLOCATIONS)
  target_compile_options(kernels PUBLIC -fsanitize=${QUANTKIT_SANITIZE} -fno-sanitize-recover=all -Og -g1)
  target_link_options(kernels PUBLIC -fsanitize=${QUANTKIT_SANITIZE})
endif()

set(QUANTKIT_KERNEL_SETS "" CACHE STRING "Build only these kernel sets, for quick checks. A VNNI set needs its base set")
option(QUANTKIT_SIMULATE_X86 "Build AVX-512 and VNNI over AVX2, with SIMDe, to test them on any CPU with AVX2")

# Only an instruction set's own folder is compiled for it. The arguments are MSVC's option, then GCC's and Clang's.
function(add_kernel_set name msvc_option)
  if(QUANTKIT_KERNEL_SETS AND NOT name IN_LIST QUANTKIT_KERNEL_SETS)
    return()
  endif()
  set_property(SOURCE kernels/isa/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS QK_HAS_${name})
  set(source kernels/isa/${name}/kernels.cpp)
  target_sources(kernels PRIVATE ${source})
  if(MSVC)
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${msvc_option}")
  else()
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
  endif()
endfunction()

add_kernel_set(portable "")

# The compiler is asked, since the host's processor says nothing of a cross build.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("#if !defined(__x86_64__) && !defined(_M_X64)\n#error\n#endif\nint main() {}" QK_X86)
if(QK_X86)
  target_compile_definitions(kernels PRIVATE QK_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512vnni ${avx512} -mavx512vnni)
  set(avxvnni ${avx2} -mavxvnni)
  if(QUANTKIT_SIMULATE_X86)
    target_compile_definitions(kernels PRIVATE QK_SIMULATED)
    foreach(name avx512 avx512vnni avxvnni)
      set(${name} ${avx2} -w -Wno-psabi -include isa/simulated_x86.h)
    endforeach()
  endif()
  add_kernel_set(avx2 /arch:AVX2 ${avx2})
  add_kernel_set(avx512 /arch:AVX512 ${avx512})
  add_kernel_set(avx512vnni /arch:AVX512 ${avx512vnni})
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni QK_AVX_VNNI)
  if(QK_AVX_VNNI OR MSVC)
    add_kernel_set(avxvnni /arch:AVX2 ${avxvnni})
  endif()
else()
  check_cxx_source_compiles("#if !defined(__aarch64__) && !defined(_M_ARM64)\n#error\n#endif\nint main() {}" QK_ARM)
endif()
if(QK_ARM)
  target_compile_definitions(kernels PRIVATE QK_ARM)
  add_kernel_set(neondot "" -march=armv8.2-a+dotprod)
endif()

nanobind_add_module(_native kernels/module.cpp)
target_link_libraries(_native PRIVATE kernels)
install(TARGETS _native LIBRARY DESTINATION quantkit)

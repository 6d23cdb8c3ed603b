cmake_minimum_required(VERSION 3.18)
project(affinet LANGUAGES CXX)

option(AFFINET_SANITIZE "Build the kernel with AddressSanitizer and UBSan" OFF)
find_package(Python REQUIRED COMPONENTS Interpreter)

set(package ${PROJECT_SOURCE_DIR}/src/affinet)
add_custom_command(
  OUTPUT ${PROJECT_BINARY_DIR}/tables.h
  COMMAND ${Python_EXECUTABLE} -B -m affinet.kernels.cpu.source ${PROJECT_BINARY_DIR}/tables.h
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/src
  DEPENDS ${package}/kernels/cpu/source.py ${package}/invariants/tables.py
          ${package}/invariants/local_tables.py ${package}/invariants/polynomials.py)
add_custom_target(tables DEPENDS ${PROJECT_BINARY_DIR}/tables.h)

# One library for each instruction set; the widest that the processor has is chosen at run time.
function(add_kernel build)
  set(target _fused_${build})
  add_library(${target} MODULE ${package}/kernels/cpu/csrc/library.cpp)
  add_dependencies(${target} tables)
  set_target_properties(${target} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE ${package}/kernels/cpu/csrc ${PROJECT_BINARY_DIR})
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=fast -Wall ${ARGN})
  if(AFFINET_SANITIZE)
    target_compile_options(${target} PRIVATE -O1 -g -fsanitize=address,undefined
                                             -fno-sanitize-recover=all)
    target_link_options(${target} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${target} DESTINATION affinet/kernels)
endfunction()

add_kernel(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel(avx2 -mavx2 -mfma)
  add_kernel(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
endif()

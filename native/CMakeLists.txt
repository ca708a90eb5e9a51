# Builds Corral's kernels once for each instruction set of this kind of processor. corral/llama/native.py picks one.
# Each form is a file of its own, so that the linker cannot mix one set's inline functions into another's code.
cmake_minimum_required(VERSION 3.20)
project(corral CXX)

set(OUTPUT "${PROJECT_SOURCE_DIR}/../src/corral/llama/kernels" CACHE PATH "The folder that gets the library")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS *.cpp)
find_package(Threads REQUIRED)

function(add_form name)
  add_library(${name} MODULE ${SOURCES})
  target_link_libraries(${name} PRIVATE Threads::Threads)
  target_compile_definitions(${name} PRIVATE SIMD_HEADER="simd/${name}.h")
  target_include_directories(${name} PRIVATE .)
  # Only `fma` may fuse, or two copies of one loop could round differently.
  target_compile_options(${name} PRIVATE ${ARGN} $<$<NOT:$<BOOL:${MSVC}>>:-ffp-contract=off -Wall -Wextra>)
  # One suffix on every system. The generator expression keeps Visual Studio from adding a folder.
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .so LIBRARY_OUTPUT_DIRECTORY $<1:${OUTPUT}>)
endfunction()

add_form(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  add_form(neon)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$" AND MSVC)
  add_form(avx2 /arch:AVX2)
  add_form(avx512 /arch:AVX512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_form(avx2 -mavx2 -mfma -mf16c)
  add_form(avx512 -mavx512f -mfma -mf16c)
endif()

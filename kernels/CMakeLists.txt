cmake_minimum_required(VERSION 3.26...3.31)
project(edge_tta_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(SANITIZE "Check memory accesses and undefined behaviour" OFF)

find_package(Threads REQUIRED)
find_package(Python 3.14 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

set(flags_avx2 -mavx2 -mfma -mpopcnt)
set(flags_avxvnni ${flags_avx2} -mavxvnni)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mprefer-vector-width=512)
set(flags_dotprod -march=armv8.2-a+dotprod)
set(builds baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND builds avx2 avx512)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni HAS_AVXVNNI)  # from GCC 11 and Clang 12
  if(HAS_AVXVNNI)
    list(APPEND builds avxvnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  list(APPEND builds dotprod)
  # GCC would hoist a tile's loads above its products, and then spill sums for want of registers.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

nanobind_add_module(_cpu BACKEND_MODULE nanobind_backend NB_DOMAIN edge_tta_cpu cpu.cpp)
target_compile_definitions(_cpu PRIVATE HAS_AVXVNNI=$<BOOL:${HAS_AVXVNNI}>)
install(TARGETS _cpu LIBRARY DESTINATION edge_tta_runtime)

file(GLOB sources CONFIGURE_DEPENDS conv/*.cpp ops/*.cpp module.cpp)

# Each build is a module of its own, so the linker can never hand one build's code to another.
foreach(build IN LISTS builds)
  set(target _kernels_${build})
  nanobind_add_module(${target} BACKEND_MODULE nanobind_backend NOMINSIZE NB_DOMAIN edge_tta_${build} ${sources})
  target_include_directories(${target} PRIVATE .)
  target_compile_definitions(${target} PRIVATE MODULE_NAME=${target})
  target_compile_options(${target} PRIVATE -O2 -ftree-vectorize -funswitch-loops -fno-math-errno -ffp-contract=fast
                                           -Wall -Wno-psabi -Wno-uninitialized -Wno-maybe-uninitialized ${flags_${build}})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  if(SANITIZE)
    target_compile_options(${target} PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(${target} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION edge_tta_runtime)
endforeach()

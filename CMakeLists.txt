# Builds the row store's kernels. pip runs it through scikit-build-core.
cmake_minimum_required(VERSION 3.18...4.1)
project(splitstep LANGUAGES CXX)

option(SPLITSTEP_WERROR "Treat warnings as errors" OFF)
option(SPLITSTEP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/splitstep/_tables/native/*.cc)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_compile_features(_native PRIVATE cxx_std_17)
target_link_libraries(_native PRIVATE Python::NumPy Threads::Threads ${CMAKE_DL_LIBS})
# Without -ffp-contract=off, the bits would depend on the instruction set. The next three only let loops vectorize.
target_compile_options(_native PRIVATE
  -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd -Wall -Wextra)
# GCC would fuse two rounds of the series in catch_up.h, and then vectorize neither.
target_compile_options(_native PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-loop-unroll-and-jam>)
# The bindings only pass arguments on, and compile in half the time like this.
file(GLOB bindings src/splitstep/_tables/native/*module.cc)
set_source_files_properties(${bindings} PROPERTIES COMPILE_OPTIONS -O1)

if(SPLITSTEP_WERROR)
  target_compile_options(_native PRIVATE -Werror)
endif()
if(SPLITSTEP_SANITIZE)
  target_compile_options(_native PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(_native PRIVATE -fsanitize=address,undefined)
endif()

if(SKBUILD_STATE STREQUAL "editable")
  install(TARGETS _native LIBRARY DESTINATION "${PROJECT_SOURCE_DIR}/src/splitstep/_tables")
  file(WRITE "${PROJECT_BINARY_DIR}/splitstep.pth" "${PROJECT_SOURCE_DIR}/src\n")
  install(FILES "${PROJECT_BINARY_DIR}/splitstep.pth" DESTINATION .)
else()
  install(TARGETS _native LIBRARY DESTINATION splitstep/_tables)
endif()

# Builds Lockstep on any LibTorch. docs/installing.md says how to use it.
cmake_minimum_required(VERSION 3.25)

file(STRINGS framework/version.h version REGEX "kVersion")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(Lockstep VERSION ${version} LANGUAGES CXX)

option(LOCKSTEP_HARNESS "Build Lockstep::testing, which needs GoogleTest and yaml-cpp" ON)
option(LOCKSTEP_COMMAND "With the harness, build the lockstep command" ${PROJECT_IS_TOP_LEVEL})
set(LOCKSTEP_TESTS "" CACHE STRING "Which of Lockstep's own tests to build: all, gpu or none")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
include(GNUInstallDirs)

if(NOT TARGET torch)
  find_package(Torch 2.10 REQUIRED)
endif()
find_package(Threads REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
# PyTorch ships fmt's headers among its own, and another copy would be hidden by those.
find_path(LOCKSTEP_FMT_INCLUDE_DIR fmt/format.h HINTS ${TORCH_INCLUDE_DIRS} REQUIRED)

# Any file that includes LibTorch costs many seconds, so the sources of a Bazel target compile as one
# unit. Each target's path joins the list lockstep_<kind>_paths, and names its <path>_sources.
macro(bazel_target kind path)
  string(MAKE_C_IDENTIFIER ${path} unit)
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${unit})
  list(APPEND lockstep_${kind}_paths ${path})
  set(${path}_sources ${ARGN})
endmacro()
include(tools/build/targets.cmake)
set(in_units UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
# GCC takes the sources that a unit includes for headers.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)

# Whatever is neither the framework, the command nor the library that it loads is the harness.
set(layers "")
foreach(path IN LISTS lockstep_library_paths)
  string(REGEX MATCH "^[^/]+" layer ${path})
  list(APPEND layers ${layer})
  if(path MATCHES "^(python/|mocks/guests/compiled_program)")
    set(layer guest)
  elseif(NOT layer MATCHES "^(framework|tools)$")
    set(layer harness)
  endif()
  list(APPEND lockstep_${layer}_sources ${${path}_sources})
endforeach()
list(REMOVE_DUPLICATES layers)

# Includes read "lockstep/<path in the repository>".
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/include/lockstep")
foreach(layer IN LISTS layers)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${layer}"
       "${PROJECT_BINARY_DIR}/include/lockstep/${layer}" SYMBOLIC)
endforeach()

# Adds lockstep_<name> and Lockstep::<name>, from the sources that follow.
function(lockstep_library name type)
  add_library(lockstep_${name} ${type} ${ARGN})
  add_library(Lockstep::${name} ALIAS lockstep_${name})
  set_target_properties(lockstep_${name} PROPERTIES EXPORT_NAME ${name} ${in_units})
  if(PROJECT_IS_TOP_LEVEL)
    install(TARGETS lockstep_${name} EXPORT Lockstep
      OBJECTS DESTINATION "${CMAKE_INSTALL_LIBDIR}/lockstep")
  endif()
endfunction()

# It links only LibTorch's CPU part, so that a test gets virtual GPUs from a CUDA LibTorch too.
lockstep_library(framework STATIC ${lockstep_framework_sources})
target_compile_features(lockstep_framework PUBLIC cxx_std_20)
target_compile_definitions(lockstep_framework PUBLIC FMT_HEADER_ONLY=1)
target_compile_options(lockstep_framework PUBLIC  # See tools/build/bazelrc.
  "$<$<AND:$<CXX_COMPILER_ID:Clang>,$<VERSION_GREATER:$<CXX_COMPILER_VERSION>,18>>:-fclang-abi-compat=17>")
target_include_directories(lockstep_framework
  PUBLIC "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>"
         "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
  PRIVATE framework/host/internal/gloo_declarations)
target_include_directories(lockstep_framework SYSTEM
  PUBLIC "$<BUILD_INTERFACE:${TORCH_INCLUDE_DIRS};${LOCKSTEP_FMT_INCLUDE_DIR}>")
target_link_libraries(lockstep_framework PUBLIC torch_cpu c10 Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")
target_precompile_headers(lockstep_framework
  PRIVATE <fmt/ranges.h> <torch/torch.h> <torch/csrc/distributed/c10d/ProcessGroup.hpp>)

if(TARGET torch_cuda)
  find_path(LOCKSTEP_NCCL_INCLUDE_DIR nccl.h REQUIRED
    HINTS ${TORCH_INCLUDE_DIRS} "${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include")
  # Objects are linked before any library, so this takes the place of the framework's own nccl.cc.
  lockstep_library(nccl OBJECT ${framework/host/nccl_sources})
  target_compile_definitions(lockstep_nccl PRIVATE USE_C10D_NCCL)
  target_include_directories(lockstep_nccl SYSTEM PRIVATE "${LOCKSTEP_NCCL_INCLUDE_DIR}")
  target_link_libraries(lockstep_nccl PUBLIC lockstep_framework torch)
  lockstep_library(cuda INTERFACE)
  target_link_libraries(lockstep_cuda INTERFACE lockstep_nccl "$<TARGET_OBJECTS:Lockstep::nccl>")
endif()

if(LOCKSTEP_HARNESS)
  if(NOT TARGET GTest::gmock)
    find_package(GTest CONFIG REQUIRED)
  endif()
  find_package(yaml-cpp 0.8 REQUIRED)
  lockstep_library(harness STATIC ${lockstep_harness_sources})
  target_link_libraries(lockstep_harness PUBLIC lockstep_framework GTest::gmock
    PRIVATE yaml-cpp::yaml-cpp "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")
  target_precompile_headers(lockstep_harness REUSE_FROM lockstep_framework)

  # Virtual GPUs and the GoogleTest listeners register themselves, and nothing need name them.
  lockstep_library(testing INTERFACE)
  target_link_libraries(lockstep_testing INTERFACE "$<LINK_LIBRARY:WHOLE_ARCHIVE,Lockstep::harness>")
  # The harness reads the file and line of a plain c10d call from the stack.
  target_compile_options(lockstep_testing INTERFACE "$<$<NOT:$<CONFIG:Debug,RelWithDebInfo>>:-g1>")

  if(LOCKSTEP_COMMAND)
    find_package(CLI11 2.6 REQUIRED)
    add_library(lockstep_commands STATIC ${lockstep_tools_sources})
    target_precompile_headers(lockstep_commands REUSE_FROM lockstep_framework)
    set_target_properties(lockstep_commands PROPERTIES ${in_units})
    target_link_libraries(lockstep_commands PUBLIC lockstep_harness yaml-cpp::yaml-cpp)
    add_executable(lockstep tools/main.cc)
    target_link_libraries(lockstep PRIVATE lockstep_commands CLI11::CLI11)
    target_link_options(lockstep PRIVATE LINKER:--as-needed)
    install(TARGETS lockstep)
    include(tools/build/simulate.cmake)
    install(DIRECTORY scenarios/library/ DESTINATION share/lockstep/scenarios)
  endif()
endif()

if(LOCKSTEP_TESTS MATCHES "^(all|gpu)$")
  include(tools/build/tests.cmake)
endif()

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()
include(CMakePackageConfigHelpers)
set(package "${CMAKE_INSTALL_LIBDIR}/cmake/Lockstep")
configure_file(tools/build/LockstepConfig.cmake.in LockstepConfig.cmake @ONLY)
write_basic_package_version_file(LockstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT Lockstep NAMESPACE Lockstep:: FILE LockstepTargets.cmake DESTINATION ${package})
install(FILES "${PROJECT_BINARY_DIR}/LockstepConfig.cmake"
              "${PROJECT_BINARY_DIR}/LockstepConfigVersion.cmake" DESTINATION ${package})
list(REMOVE_ITEM layers python tools)
install(DIRECTORY ${layers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lockstep
  FILES_MATCHING PATTERN "*.h" REGEX "/(library|reference|samples|testdata)$" EXCLUDE)

# Lockstep's own tests. With LOCKSTEP_TESTS=all, ctest runs them on virtual GPUs. With gpu, only the
# files with gated tests are built, for real GPUs, and the target gpu_tests runs those.
enable_testing()

# Tests name their files and programs from the repository's root, so this folder mirrors it.
set(root "${PROJECT_BINARY_DIR}/tests")
file(COPY README.md docs examples framework mocks scenarios testing tools DESTINATION "${root}")

# An executable at `path` under that root.
function(lockstep_program path source)
  string(REPLACE / _ target ${path})
  cmake_path(GET path PARENT_PATH folder)
  cmake_path(GET path FILENAME name)
  add_executable(${target} ${source})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY "${root}/${folder}")
  target_link_libraries(${target} PRIVATE ${ARGN})
  set(target ${target} PARENT_SCOPE)
endfunction()

add_library(lockstep_test_support INTERFACE)
target_compile_options(lockstep_test_support INTERFACE -Wno-deprecated-declarations)
target_link_libraries(lockstep_test_support
  INTERFACE Lockstep::testing GTest::gmock_main nlohmann_json::nlohmann_json)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}"
  examples/*_test.cc framework/*_test.cc mocks/*_test.cc scenarios/*_test.cc testing/*_test.cc
  tools/*_test.cc)
foreach(source IN LISTS sources)
  string(REGEX REPLACE "\\.cc$" "" path ${source})
  file(STRINGS ${source} gated REGEX "^LOCKSTEP_GPU_TEST|SUITE_P.Gpu,")
  if(LOCKSTEP_TESTS STREQUAL all)
    lockstep_program(${path} ${source} lockstep_test_support lockstep_commands)
    add_test(NAME ${path} COMMAND ${target} WORKING_DIRECTORY "${root}")
  elseif(gated)
    lockstep_program(${path} ${source} lockstep_test_support Lockstep::cuda)
    list(APPEND gated_programs $<TARGET_FILE:${target}>)
  else()
    continue()
  endif()
  if(first_test)
    target_precompile_headers(${target} REUSE_FROM ${first_test})
  else()
    target_precompile_headers(${target} PRIVATE <fmt/ranges.h> <gmock/gmock.h> <nlohmann/json.hpp>
      <torch/torch.h> <torch/csrc/distributed/c10d/ProcessGroup.hpp>)
    set(first_test ${target})
  endif()
endforeach()

if(LOCKSTEP_TESTS STREQUAL all)
  lockstep_program(examples/classifier examples/classifier.cc Lockstep::framework)
  lockstep_program(framework/host/mishaps framework/host/internal/mishaps_main.cc Lockstep::framework)
  add_test(NAME scenarios/library COMMAND lockstep run "${root}/scenarios/library")
else()
  add_custom_target(gpu_tests USES_TERMINAL WORKING_DIRECTORY "${root}"
    COMMAND python3 "${PROJECT_SOURCE_DIR}/tools/standalone.py" ${gated_programs})
endif()

# Lockstep's own tests. With LOCKSTEP_TESTS=all, ctest runs them on virtual GPUs. With gpu, only the
# programs with gated tests are built, for real GPUs, with what tools/gpu_proof.py runs besides. The
# target gpu_tests runs those tests.
enable_testing()

# Tests name their files and programs from the repository's root, so this folder mirrors it.
set(root "${PROJECT_BINARY_DIR}/tests")
file(COPY README.md docs examples ${layers} DESTINATION "${root}")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/examples" "${PROJECT_BINARY_DIR}/include/lockstep/examples"
  SYMBOLIC)

# The program of a Bazel target, at `path` under that root, with the libraries that follow.
function(lockstep_program path)
  string(REPLACE / _ target ${path})
  cmake_path(GET path PARENT_PATH folder)
  cmake_path(GET path FILENAME name)
  add_executable(${target} ${${path}_sources})
  set_target_properties(${target} PROPERTIES ${in_units}
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY "${root}/${folder}")
  target_link_libraries(${target} PRIVATE ${ARGN})
  set(target ${target} PARENT_SCOPE)
endfunction()

add_library(lockstep_test_support INTERFACE)
target_compile_options(lockstep_test_support INTERFACE -O0 -Wno-deprecated-declarations)
target_link_libraries(lockstep_test_support
  INTERFACE Lockstep::testing GTest::gmock_main nlohmann_json::nlohmann_json)

set(real_gpus $<TARGET_NAME_IF_EXISTS:Lockstep::cuda>)

foreach(path IN LISTS lockstep_gpu_test_paths lockstep_test_paths)
  if(LOCKSTEP_TESTS STREQUAL all)
    lockstep_program(${path} lockstep_test_support lockstep_commands)
    # The commands link the harness too, and CMake 3.25 wants one way for both.
    set_target_properties(${target} PROPERTIES LINK_LIBRARY_OVERRIDE_lockstep_harness WHOLE_ARCHIVE)
    add_test(NAME ${path} COMMAND ${target} WORKING_DIRECTORY "${root}")
  elseif(path IN_LIST lockstep_gpu_test_paths)
    lockstep_program(${path} lockstep_test_support ${real_gpus})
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
  foreach(path IN LISTS lockstep_binary_paths)
    lockstep_program(${path} Lockstep::framework lockstep_commands CLI11::CLI11
      nlohmann_json::nlohmann_json)
  endforeach()
  foreach(library IN ITEMS liblockstep_guest.so liblockstep_preload.so)
    file(CREATE_LINK "${PROJECT_BINARY_DIR}/${library}" "${root}/tools/${library}" SYMBOLIC)
  endforeach()
  add_test(NAME scenarios/library COMMAND lockstep run "${root}/scenarios/library")
else()
  set(programs "")
  foreach(path IN ITEMS examples/classifier framework/host/mishaps tools/proof/timing)
    lockstep_program(${path} Lockstep::framework ${real_gpus})
    list(APPEND programs ${target})
  endforeach()
  # Compiled once, and linked with each kind of GPU.
  add_library(lockstep_observe OBJECT ${tools/proof/observe_sources})
  target_link_libraries(lockstep_observe PUBLIC lockstep_harness nlohmann_json::nlohmann_json)
  set(tools/proof/observe_sources "")
  lockstep_program(tools/proof/observe lockstep_observe)
  lockstep_program(tools/proof/observe_real lockstep_observe ${real_gpus})

  file(GENERATE OUTPUT gated_programs.txt CONTENT "$<JOIN:${gated_programs},\n>\n")
  add_custom_target(gpu_tests USES_TERMINAL WORKING_DIRECTORY "${root}"
    COMMAND python3 "${PROJECT_SOURCE_DIR}/tools/standalone.py" ${gated_programs})
  add_dependencies(gpu_tests ${programs})
endif()

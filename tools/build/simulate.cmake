# The two libraries that `lockstep simulate` loads into a program, and the Python wheel's files.
add_library(lockstep_guest MODULE ${lockstep_guest_sources})
set_target_properties(lockstep_guest PROPERTIES ${in_units})
target_precompile_headers(lockstep_guest REUSE_FROM lockstep_framework)
target_link_libraries(lockstep_guest PRIVATE lockstep_harness)

add_library(lockstep_preload MODULE mocks/guests/internal/preload.cc)
target_link_libraries(lockstep_preload PRIVATE ${CMAKE_DL_LIBS})

foreach(library IN ITEMS lockstep_guest lockstep_preload)
  target_link_options(${library} PRIVATE LINKER:--as-needed)
  add_dependencies(lockstep ${library})
endforeach()
install(TARGETS lockstep_guest lockstep_preload DESTINATION lib/lockstep)

if(NOT SKBUILD)
  return()
endif()

# From site-packages/lockstep/bin: itself, pip's PyTorch, and the libraries of a conda environment.
set_target_properties(lockstep lockstep_guest PROPERTIES
  INSTALL_RPATH "$ORIGIN;$ORIGIN/../../torch/lib;$ORIGIN/../../../.."
  INSTALL_RPATH_USE_LINK_PATH OFF)
set(in_wheel DESTINATION lockstep/bin COMPONENT wheel)
install(TARGETS lockstep lockstep_guest lockstep_preload ${in_wheel})
get_target_property(yaml_kind yaml-cpp::yaml-cpp TYPE)
if(yaml_kind STREQUAL SHARED_LIBRARY)
  install(IMPORTED_RUNTIME_ARTIFACTS yaml-cpp::yaml-cpp ${in_wheel})
endif()
file(WRITE "${PROJECT_BINARY_DIR}/torch_version" "${Torch_VERSION}")
install(FILES "${PROJECT_BINARY_DIR}/torch_version" ${in_wheel})
install(FILES python/lockstep.pth DESTINATION . COMPONENT wheel)

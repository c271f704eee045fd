# lossd._core. One build serves every Python from 3.10 on, and links neither PyTorch nor JAX.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind 3 CONFIG REQUIRED HINTS ${Python_SITELIB}/nanobind/cmake)
find_path(XLA_INCLUDE_DIR xla/ffi/api/ffi.h HINTS ${Python_SITELIB}/jaxlib/include REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
# The package's name becomes a macro, in which clang-tidy would read a hyphen as a minus.
nanobind_add_module(lossd-binding BACKEND_MODULE nanobind_backend BACKEND_PYPI nanobind_backend
  NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
set_target_properties(lossd-binding PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)
target_include_directories(lossd-binding SYSTEM PRIVATE ${XLA_INCLUDE_DIR})
target_link_libraries(lossd-binding PRIVATE lossd::client lossd::kernels)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(lossd-binding PRIVATE LINKER:--version-script=${exports})
set_target_properties(lossd-binding PROPERTIES LINK_DEPENDS ${exports})

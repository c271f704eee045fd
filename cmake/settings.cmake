# Compiler settings and the include layout, for every target.

if(PROJECT_IS_TOP_LEVEL)
  include(GNUInstallDirs)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()
# Abseil's libraries are nearly always built with it, and then lack what code without it calls.
add_compile_definitions($<$<NOT:$<CONFIG:Release>>:NDEBUG>)
# A parent project with no build type would otherwise get unoptimised kernels.
add_compile_options($<$<AND:$<CONFIG:>,$<COMPILE_LANGUAGE:CXX>>:-O2>)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-dangling-else>")

if(LOSSD_SANITIZE)
  # NDEBUG_SANITIZER keeps Abseil's containers laid out as in its uninstrumented libraries.
  add_compile_definitions(NDEBUG_SANITIZER)
  add_compile_options(-O1 -g1 -fsanitize=${LOSSD_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${LOSSD_SANITIZE})
endif()

# Headers are included as they are installed, under lossd/. Links give the build the same view.
set(lossd_include ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${lossd_include}/lossd)
foreach(link kernels:kernels server:server client:client/cpp binding:client/binding tests:tests
    bench:bench)
  string(REPLACE ":" ";" link ${link})
  list(GET link 0 name)
  list(GET link 1 folder)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${lossd_include}/lossd/${name} SYMBOLIC)
endforeach()

# lossd_library(NAME SOURCE...) makes the static library lossd_NAME, also known as lossd::NAME.
function(lossd_library name)
  add_library(lossd_${name} STATIC ${ARGN})
  add_library(lossd::${name} ALIAS lossd_${name})
  set_target_properties(lossd_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(lossd_${name} PUBLIC cxx_std_20)
  target_include_directories(lossd_${name} PUBLIC
    $<BUILD_INTERFACE:${lossd_include}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  # Other builds share the compiler's cache between folders, which a precompiled header would spoil.
  if(LOSSD_SANITIZE AND name MATCHES "^(kernels|server_core|server_rpc)$")
    target_precompile_headers(lossd_${name} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/precompiled.h)
  endif()
endfunction()

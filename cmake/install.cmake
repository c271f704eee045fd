# What `cmake --install` puts in place: the server if it is built, and the libraries as the
# components of find_package(lossd). Each is exported alone, so that it needs only what it links.

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/lossd)
set(header_folder ${CMAKE_INSTALL_INCLUDEDIR}/lossd)
set(lossd_components)

# lossd_export(COMPONENT TARGET...)
macro(lossd_export component)
  install(TARGETS ${ARGN} EXPORT lossd-${component})
  install(EXPORT lossd-${component} NAMESPACE lossd:: DESTINATION ${package_folder})
  list(APPEND lossd_components ${component})
endmacro()

if(TARGET lossd_client)
  lossd_export(client lossd_client lossd_proto)
  install(DIRECTORY client/cpp/ DESTINATION ${header_folder}/client
    FILES_MATCHING PATTERN *.h REGEX "/client/cpp/[^.]+$" EXCLUDE)
  install(DIRECTORY kernels/api DESTINATION ${header_folder}/kernels)
  install(DIRECTORY ${lossd_include}/lossd/v1 DESTINATION ${header_folder}
    FILES_MATCHING PATTERN *.h)
  install(DIRECTORY proto/lossd DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endif()

if(TARGET lossd_kernels)
  lossd_export(operators lossd_operators)
  lossd_export(kernels lossd_kernels)
  get_target_property(lossd_links lossd_kernels LINK_LIBRARIES)
  install(DIRECTORY kernels DESTINATION ${header_folder}
    FILES_MATCHING PATTERN *.h REGEX "/kernels/(cpu|cuda|operators)$" EXCLUDE)
  install(FILES kernels/operators/layers.h kernels/operators/losses.h kernels/operators/tensor.h
    DESTINATION ${header_folder}/kernels/operators)
endif()

if(TARGET lossd-server)
  set_target_properties(lossd-server PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS lossd-server)
endif()

set(lossd_has_cuda OFF)
if(CUDA::cudart_static IN_LIST lossd_links)
  set(lossd_has_cuda ON)
endif()
configure_file(cmake/lossd-config.cmake.in lossd-config.cmake @ONLY)
# A later release serves any program that was written against an earlier one.
write_basic_package_version_file(lossd-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/lossd-config.cmake
  ${PROJECT_BINARY_DIR}/lossd-config-version.cmake DESTINATION ${package_folder})

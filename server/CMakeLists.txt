find_package(gRPC CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)

# All but the RPC edge is free of gRPC, so ThreadSanitizer can check it.
file(GLOB_RECURSE sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "^(main.cc|rpc/)")
lossd_library(server_core ${sources})
target_compile_definitions(lossd_server_core PUBLIC LOSSD_VERSION="${PROJECT_VERSION}")
target_link_libraries(lossd_server_core
  PUBLIC lossd::kernels absl::flat_hash_map absl::flat_hash_set absl::log absl::random_random
    absl::time prometheus-cpp::core
  PRIVATE absl::check OpenSSL::Crypto yaml-cpp::yaml-cpp)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS rpc/*.cc)
lossd_library(server_rpc ${sources})
target_link_libraries(lossd_server_rpc
  PUBLIC lossd::server_core lossd::proto gRPC::grpc++_reflection PRIVATE OpenSSL::SSL)

add_executable(lossd-server main.cc)
target_link_libraries(lossd-server PRIVATE
  lossd::server_rpc absl::flags absl::flags_parse absl::log_initialize prometheus-cpp::pull)

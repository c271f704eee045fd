file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(lossd-fuzz ${sources})
target_link_libraries(lossd-fuzz PRIVATE lossd::server_rpc absl::check absl::log_initialize)
target_link_options(lossd-fuzz PRIVATE -fsanitize=fuzzer)
# The fuzzer is steered by what the server does, and not by the code that makes its requests.
target_compile_options(lossd-fuzz PRIVATE -O0 -fno-sanitize=fuzzer-no-link)
target_compile_options(lossd_proto PRIVATE -fno-sanitize=fuzzer-no-link)
add_dependencies(lossd-fuzz lossd-server)

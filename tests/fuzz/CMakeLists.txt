# Every build compiles these, so that the linters see them. Only one with libFuzzer links them.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(fuzz_target OBJECT ${sources})
target_link_libraries(fuzz_target PUBLIC lossd::server_rpc absl::check absl::log_initialize)
target_compile_options(fuzz_target PRIVATE -O0)

if(LOSSD_SANITIZE MATCHES "fuzzer")
  add_executable(lossd-fuzz)
  target_link_libraries(lossd-fuzz PRIVATE fuzz_target)
  target_link_options(lossd-fuzz PRIVATE -fsanitize=fuzzer)
  # The fuzzer is steered by what the server does, and not by the code that makes its requests.
  target_compile_options(fuzz_target PRIVATE -fno-sanitize=fuzzer-no-link)
  target_compile_options(lossd_proto PRIVATE -fno-sanitize=fuzzer-no-link)
  add_dependencies(lossd-fuzz lossd-server)
endif()

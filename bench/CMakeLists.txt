add_executable(lossd-bench-wire wire_bench.cc)
target_link_libraries(lossd-bench-wire PRIVATE
  lossd::client lossd::proto absl::check absl::flags_parse)

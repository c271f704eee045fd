add_executable(lossd-bench-engine engine_bench.cc)
target_link_libraries(lossd-bench-engine PRIVATE lossd::kernels absl::check absl::flags_parse)

add_executable(lossd-bench-wire wire_bench.cc)
target_link_libraries(lossd-bench-wire PRIVATE
  lossd::client lossd::proto absl::check absl::flags_parse)

# For bench/operators and tests/operators, which find it on the PATH.
add_library(lossd-operators MODULE operators/bridge.cc)
target_link_libraries(lossd-operators PRIVATE lossd::operators)
set_target_properties(lossd-operators PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

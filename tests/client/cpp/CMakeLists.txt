add_executable(client_test
  accumulator_test.cc
  child.cc
  compute_test.cc
  distribution_test.cc
  examples_test.cc
  failure_test.cc
  inputs_test.cc
  open_call_test.cc
  proxy.cc
  reference.cc
  security_test.cc
  teacher_test.cc)
target_compile_options(client_test PRIVATE -O1)
target_link_libraries(client_test PRIVATE lossd::client absl::check GTest::gmock GTest::gtest_main)

# $LOSSD_SERVER overrides the server.
set_source_files_properties(child.cc PROPERTIES COMPILE_DEFINITIONS
  LOSSD_DEFAULT_SERVER="$<TARGET_FILE:lossd-server>")
set_source_files_properties(examples_test.cc PROPERTIES COMPILE_DEFINITIONS
  "LOSSD_TRAIN_HEAD=\"$<TARGET_FILE:train_head>\";LOSSD_RAW_CALL=\"$<TARGET_FILE:raw_call>\"")
add_dependencies(client_test train_head raw_call lossd-server)

add_test(NAME client COMMAND client_test)

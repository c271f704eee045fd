add_compile_options(-O1)
add_library(client_test_support STATIC child.cc proxy.cc reference.cc)
target_link_libraries(client_test_support
  PUBLIC lossd::client absl::check GTest::gmock GTest::gtest_main)
# $LOSSD_SERVER overrides the server.
set_source_files_properties(child.cc PROPERTIES COMPILE_DEFINITIONS
  LOSSD_DEFAULT_SERVER="$<TARGET_FILE:lossd-server>")
add_dependencies(client_test_support lossd-server)

file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
add_executable(client_test ${sources})
target_link_libraries(client_test PRIVATE client_test_support)
set_source_files_properties(examples_test.cc PROPERTIES COMPILE_DEFINITIONS
  "LOSSD_TRAIN_HEAD=\"$<TARGET_FILE:train_head>\";LOSSD_RAW_CALL=\"$<TARGET_FILE:raw_call>\"")
add_dependencies(client_test train_head raw_call)

add_test(NAME client COMMAND client_test)

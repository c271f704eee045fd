file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
add_executable(lossd-kernels-test ${sources})
target_link_libraries(lossd-kernels-test PRIVATE lossd::kernels absl::check GTest::gmock_main)
add_test(NAME kernels COMMAND lossd-kernels-test)

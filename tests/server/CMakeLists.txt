if(NOT TARGET lossd::server_core)
  return()
endif()
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(lossd-server-test ${sources})
target_link_libraries(lossd-server-test PRIVATE lossd::server_core absl::check GTest::gmock_main)
add_test(NAME server COMMAND lossd-server-test)
# ThreadSanitizer cannot see OpenMP's barriers.
set_tests_properties(server PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(lossd-server-test ${sources})
target_link_libraries(lossd-server-test PRIVATE lossd::server_core absl::check GTest::gmock_main)
add_test(NAME server COMMAND lossd-server-test)
# ThreadSanitizer cannot see OpenMP's barriers.
set_tests_properties(server PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)

# Apart from the rest, since they link gRPC.
foreach(name decode supervisor)
  add_executable(lossd-${name}-test rpc/${name}_test.cc)
  target_link_libraries(lossd-${name}-test PRIVATE lossd::server_rpc absl::check GTest::gmock_main)
  add_test(NAME ${name} COMMAND lossd-${name}-test)
endforeach()
set_tests_properties(server decode supervisor PROPERTIES TIMEOUT 300)

if(LOSSD_SANITIZE STREQUAL "thread")  # See tsan_support.cc.
  set(absl _ZN4absl12lts_${absl_VERSION})
  foreach(function
      MUTEX_LOCK=${absl}5Mutex4lockEv
      MUTEX_UNLOCK=${absl}5Mutex6unlockEv
      MUTEX_LOCK_SHARED=${absl}5Mutex11lock_sharedEv
      MUTEX_UNLOCK_SHARED=${absl}5Mutex13unlock_sharedEv
      CONDVAR_WAIT=${absl}7CondVar10WaitCommonEPNS0_5MutexENS0_24synchronization_internal13KernelTimeoutE)
    set_property(SOURCE tsan_support.cc APPEND PROPERTY COMPILE_DEFINITIONS ${function})
    string(REGEX REPLACE ".*=" "" symbol ${function})
    target_link_options(lossd-server-test PRIVATE LINKER:--wrap=${symbol})
  endforeach()
endif()

find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
lossd_library(client ${sources})
# So that hashing a weight is vectorised.
set_source_files_properties(heads/fingerprint.cc PROPERTIES COMPILE_OPTIONS -O3)
target_include_directories(lossd_client SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(lossd_client
  PUBLIC lossd::proto absl::status absl::status_macros absl::statusor absl::time
  PRIVATE absl::cord absl::random_random absl::str_format absl::synchronization)

find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

lossd_library(client
  client.cc
  distribution.cc
  internal/batch.cc
  internal/connections.cc
  internal/credentials.cc
  internal/exchange.cc
  internal/fingerprint.cc
  internal/head_source.cc
  internal/ledger.cc
  internal/operation.cc
  internal/packed_rows.cc
  internal/replicas.cc
  internal/request_checks.cc
  internal/retry.cc
  internal/rpc.cc
  internal/sequences.cc
  internal/views.cc)
target_include_directories(lossd_client SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(lossd_client
  PUBLIC lossd::proto absl::status absl::status_macros absl::statusor absl::time
  PRIVATE absl::cord absl::random_random absl::str_format absl::synchronization)

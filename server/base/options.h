#ifndef LOSSD_SERVER_BASE_OPTIONS_H_
#define LOSSD_SERVER_BASE_OPTIONS_H_

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "lossd/kernels/backend.h"

namespace lossd::server {

// The server's settings; main.cc describes each as a flag. A size of 0 means "by the device".
struct Options {
  kernels::BackendOptions backend;
  int64_t workspace_bytes = 0;
  int64_t chunk_rows = 0;
  int64_t resident_bytes = 0;
  int64_t call_bytes = 0;
  int64_t open_call_bytes = 0;
  int64_t host_bytes = 0;
  int64_t teacher_cache_bytes = 0;
  int max_queued_calls = 256;
  int max_streams = 2048;
  absl::Duration idle_timeout = absl::Minutes(1);
  absl::Duration open_call_timeout = absl::Minutes(10);
  absl::Duration lease = absl::Hours(1);
  absl::Duration teacher_timeout = absl::Minutes(2);
  std::string tenants_file;
  // G that the workspace has no room for draws on open_call_bytes. So it is by default.
  bool workspace_overflows = false;

  // The part of host_bytes that is gRPC's, for messages on their way in and out.
  int64_t message_bytes() const { return host_bytes / 2; }
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_BASE_OPTIONS_H_

#ifndef LOSSD_CLIENT_OPTIONS_H_
#define LOSSD_CLIENT_OPTIONS_H_

#include <string>

#include "absl/time/time.h"

namespace lossd::client {

// Where lossd-server listens unless told otherwise.
inline constexpr char kDefaultAddress[] = "127.0.0.1:50551";

struct Options {
  // HOST:PORT of one server. Default: $LOSSD_ADDRESS, or else kDefaultAddress.
  std::string address;
  // The TCP connections over which large tensors are spread. From 1 to 16.
  int connections = 8;
  // The deadline of each operation, retries included.
  absl::Duration timeout = absl::Minutes(5);
  // How long to wait for a server that this client has never reached.
  absl::Duration connect_timeout = absl::Seconds(2);
  // Whether to follow $https_proxy and its kin.
  bool use_proxy = false;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_OPTIONS_H_

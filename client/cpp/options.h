#ifndef LOSSD_CLIENT_OPTIONS_H_
#define LOSSD_CLIENT_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/time/time.h"

namespace lossd::client {

// Where lossd-server listens unless told otherwise.
inline constexpr char kDefaultAddress[] = "127.0.0.1:50551";

// A field left empty comes from the environment: token from $LOSSD_TOKEN, and so on. The files may
// be replaced while a client runs. It reads the token for each RPC, and the certificates again
// whenever it cannot connect.
struct Credentials {
  std::string token;
  std::string token_file;
  std::string ca_file;    // Who may sign the server's certificate. Default: the public authorities.
  std::string cert_file;  // With key_file, the client's own certificate, for mutual TLS.
  std::string key_file;
  std::string server_name;  // The name in the server's certificate. Default: the address's host.
  std::optional<bool> tls;  // Default: whether a CA or a certificate is given.
  // Says that something else encrypts the link, such as a service mesh. Unless it is set, a token
  // goes without TLS only to loopback or a Unix socket.
  std::optional<bool> encrypted_link;
};

struct Options {
  // HOST:PORT, or several joined by commas. A name stands for each of its DNS records; "localhost",
  // and a gRPC target such as unix:PATH, for one server. Default: $LOSSD_ADDRESS, or else
  // kDefaultAddress.
  std::string address;
  // The TCP connections over which large tensors are spread. From 1 to 16.
  int connections = 8;
  // The deadline of each operation, retries included.
  absl::Duration timeout = absl::Minutes(5);
  // How long to keep trying a server that this client has never reached.
  absl::Duration connect_timeout = absl::Seconds(2);
  // Whether to follow $https_proxy and its kin. Names are then the proxy's to resolve.
  bool use_proxy = false;
  Credentials credentials;
  // Which of the address's servers to take, in sorted order and modulo their number. The client
  // stays with it until it fails and has left DNS. Default: $RANK, or else 0.
  std::optional<int64_t> rank;
  // The most host memory in which an accumulator keeps a step's rows, to send them again should
  // the server lose its sum.
  int64_t replay_bytes = int64_t{4} << 30;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_OPTIONS_H_

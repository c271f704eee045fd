#ifndef LOSSD_SERVER_RPC_TLS_H_
#define LOSSD_SERVER_RPC_TLS_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace grpc {
class ServerCredentials;
}  // namespace grpc

namespace lossd::server {

// Paths of PEM files. All empty for no TLS.
struct TlsFiles {
  std::string cert;
  std::string key;
  std::string client_ca;  // If set, a client needs a certificate that one of these has signed.
};

// New connections follow the files as they change. INVALID_ARGUMENT if they are of no use now.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerCredentialsFor(
    const TlsFiles& files);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_TLS_H_

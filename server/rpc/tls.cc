#include "lossd/server/rpc/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/security/tls_certificate_provider.h"
#include "grpcpp/security/tls_credentials_options.h"
#include "lossd/server/base/names.h"

namespace lossd::server {
namespace {

constexpr unsigned kRefreshSeconds = 1;

// gRPC would start with files that are of no use, and then fail every handshake.
absl::Status CheckFiles(const TlsFiles& files) {
  SSL_CTX* context = SSL_CTX_new(TLS_server_method());
  const absl::Cleanup free_context = [&] { SSL_CTX_free(context); };
  SSL_CTX_set_default_passwd_cb(context,
                                [](char*, int, int, void*) { return 0; });  // Never prompt.
  const auto refuse = [](std::string_view flag, const std::string& path, std::string_view needed) {
    ERR_clear_error();
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is %s, but must be a readable PEM file with %s", flag, Quote(path), needed));
  };
  if (SSL_CTX_use_certificate_chain_file(context, files.cert.c_str()) != 1) {
    return refuse("--tls_cert", files.cert, "the server's certificate");
  }
  if (SSL_CTX_use_PrivateKey_file(context, files.key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    return refuse("--tls_key", files.key, "the unencrypted key of --tls_cert");
  }
  if (!files.client_ca.empty() && SSL_CTX_load_verify_file(context, files.client_ca.c_str()) != 1) {
    return refuse("--tls_client_ca", files.client_ca, "the certificates that sign the clients'");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerCredentialsFor(
    const TlsFiles& files) {
  if (files.cert.empty() && files.key.empty() && files.client_ca.empty())
    return grpc::InsecureServerCredentials();
  ABSL_RETURN_IF_ERROR(CheckFiles(files));
  const auto provider = std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
      files.key, files.cert, files.client_ca, /*spiffe_bundle_map_path=*/"", kRefreshSeconds);
  ABSL_ASSIGN_OR_RETURN(auto options,
                        grpc::experimental::TlsServerCredentialsOptions::Create(provider));
  if (!files.client_ca.empty()) {
    options.set_root_certificate_provider(provider);
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(options);
}

}  // namespace lossd::server

// Reads the files that Credentials names. Every failure is INVALID_ARGUMENT.

#ifndef LOSSD_CLIENT_TRANSPORT_CREDENTIALS_H_
#define LOSSD_CLIENT_TRANSPORT_CREDENTIALS_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "lossd/client/options.h"

namespace lossd::client::internal {

// PEM; empty where there is no file.
struct Certificates {
  std::string ca, key, cert;

  bool operator==(const Certificates&) const = default;
};

// Empty if it is not set.
std::string FromEnvironment(const char* variable);

// Fills in what is unset from the environment, the switches included, and checks that it fits
// together.
absl::StatusOr<Credentials> CompleteCredentials(Credentials credentials);

// Without the white space around it. Empty if there is none.
absl::StatusOr<std::string> ReadToken(const Credentials& credentials);

absl::StatusOr<Certificates> ReadCertificates(const Credentials& credentials);

// What to check, if gRPC's words for why it could not connect leave no doubt.
std::optional<std::string_view> TlsMistake(std::string_view failure);

// What to check, given gRPC's words for why it could not connect.
std::string_view ConnectionAdvice(const Credentials& credentials, std::string_view failure);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TRANSPORT_CREDENTIALS_H_

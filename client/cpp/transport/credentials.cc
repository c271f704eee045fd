#include "lossd/client/transport/credentials.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <sstream>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace lossd::client::internal {
namespace {

absl::StatusOr<std::string> ReadFile(std::string_view what, const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    return absl::InvalidArgumentError(absl::StrFormat("cannot read the %s \"%s\"", what, path));
  }
  std::ostringstream contents;
  contents << file.rdbuf();
  return contents.str();
}

absl::StatusOr<std::string> ReadPem(std::string_view what, const std::string& path,
                                    std::string_view label) {
  if (path.empty()) return "";
  ABSL_ASSIGN_OR_RETURN(std::string pem, ReadFile(what, path));
  if (absl::StrContains(pem, absl::StrCat(label, "-----")) &&
      !absl::StrContains(pem, "ENCRYPTED")) {
    return pem;
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("the %s \"%s\" holds no %s in unencrypted PEM form", what, path,
                      absl::AsciiStrToLower(label)));
}

absl::Status CompleteSwitch(const char* variable, std::optional<bool>& value) {
  const std::string text = FromEnvironment(variable);
  if (value || text.empty() || absl::SimpleAtob(text, &value.emplace())) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("$%s is \"%s\", but must be 1 or 0", variable, text));
}

bool Says(std::string_view failure, std::initializer_list<std::string_view> signs) {
  return std::ranges::any_of(
      signs, [&](std::string_view sign) { return absl::StrContainsIgnoreCase(failure, sign); });
}

}  // namespace

std::string FromEnvironment(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

absl::StatusOr<Credentials> CompleteCredentials(Credentials credentials) {
  auto& [token, token_file, ca_file, cert_file, key_file, server_name, tls, encrypted_link] =
      credentials;
  if (token.empty() && token_file.empty()) {
    token = FromEnvironment("LOSSD_TOKEN");
    token_file = FromEnvironment("LOSSD_TOKEN_FILE");
  }
  if (!token.empty() && !token_file.empty()) {
    return absl::InvalidArgumentError(
        "there is both a token ($LOSSD_TOKEN) and a token_file ($LOSSD_TOKEN_FILE); give one of "
        "them");
  }
  ABSL_RETURN_IF_ERROR(CompleteSwitch("LOSSD_TLS", tls));
  ABSL_RETURN_IF_ERROR(CompleteSwitch("LOSSD_ENCRYPTED_LINK", encrypted_link));
  encrypted_link = encrypted_link.value_or(false);
  if (tls.value_or(true)) {
    if (ca_file.empty()) ca_file = FromEnvironment("LOSSD_CA_FILE");
    if (cert_file.empty()) cert_file = FromEnvironment("LOSSD_CERT_FILE");
    if (key_file.empty()) key_file = FromEnvironment("LOSSD_KEY_FILE");
    if (server_name.empty()) server_name = FromEnvironment("LOSSD_SERVER_NAME");
  }
  const bool has_files = !ca_file.empty() || !cert_file.empty();
  tls = tls.value_or(has_files);
  if (cert_file.empty() != key_file.empty()) {
    return absl::InvalidArgumentError(
        "cert_file ($LOSSD_CERT_FILE) and key_file ($LOSSD_KEY_FILE) must be given together");
  }
  if (!*tls && (has_files || !server_name.empty())) {
    return absl::InvalidArgumentError(
        "TLS is off, so ca_file, cert_file and server_name would have no effect; set tls or "
        "$LOSSD_TLS=1");
  }
  return credentials;
}

absl::StatusOr<std::string> ReadToken(const Credentials& credentials) {
  std::string text = credentials.token;
  std::string source = "the token";
  if (!credentials.token_file.empty()) {
    ABSL_ASSIGN_OR_RETURN(text, ReadFile("token_file", credentials.token_file));
    source = absl::StrFormat("the token_file \"%s\"", credentials.token_file);
  } else if (text.empty()) {
    return text;
  }
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const std::string_view token =
      absl::StripAsciiWhitespace(absl::StripPrefix(text, kByteOrderMark));
  if (!token.empty() && std::ranges::all_of(token, absl::ascii_isprint)) return std::string(token);
  return absl::InvalidArgumentError(source + " must be one line of printable ASCII, and not empty");
}

absl::StatusOr<Certificates> ReadCertificates(const Credentials& credentials) {
  Certificates read;
  ABSL_ASSIGN_OR_RETURN(read.ca, ReadPem("ca_file", credentials.ca_file, "CERTIFICATE"));
  ABSL_ASSIGN_OR_RETURN(read.key, ReadPem("key_file", credentials.key_file, "PRIVATE KEY"));
  ABSL_ASSIGN_OR_RETURN(read.cert, ReadPem("cert_file", credentials.cert_file, "CERTIFICATE"));
  return read;
}

std::optional<std::string_view> TlsMistake(std::string_view failure) {
  if (Says(failure, {"wrong_version_number", "wrong version number"})) {
    return "it does not speak TLS; give it --tls_cert, or turn off TLS here";
  }
  if (Says(failure, {"certificate_verify_failed", "certificate verify failed"})) {
    return "its certificate has expired or is not trusted; check ca_file ($LOSSD_CA_FILE)";
  }
  if (Says(failure, {"peer certificate", "hostname verification"})) {
    return "its certificate is for another name; check server_name ($LOSSD_SERVER_NAME)";
  }
  if (Says(failure, {"failed to create secur", "empty address list"})) {
    return "ca_file, cert_file or key_file is damaged, or the key is not the certificate's; or, "
           "without ca_file, this machine has no ca-certificates";
  }
  return std::nullopt;
}

std::string_view ConnectionAdvice(const Credentials& credentials, std::string_view failure) {
  if (const std::optional<std::string_view> mistake = TlsMistake(failure)) return *mistake;
  if (!Says(failure, {"closed", "reset", "broken pipe", "alert", "tsi_"})) {
    return "start one with `lossd serve`, or correct the address";
  }
  if (!*credentials.tls) return "it hangs up; if it speaks TLS, set ca_file ($LOSSD_CA_FILE)";
  return "it hangs up; check that it speaks TLS, and that cert_file ($LOSSD_CERT_FILE) is signed "
         "by its --tls_client_ca, if it has one";
}

}  // namespace lossd::client::internal

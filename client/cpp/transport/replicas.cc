#include "lossd/client/transport/replicas.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <set>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lossd/client/transport/credentials.h"

namespace lossd::client::internal {
namespace {

// Anything else is one server, and gRPC's to resolve.
bool IsNameAndPort(const std::string& host, std::string_view port) {
  return !host.empty() && host.find_first_of(":/[]") == std::string::npos && host != "unix" &&
         !absl::EqualsIgnoreCase(host, "localhost") && !port.empty() &&
         std::ranges::all_of(port, absl::ascii_isdigit);
}

absl::StatusOr<std::set<std::string>> ServersAt(const std::string& part) {
  if (part.starts_with("http://") || part.starts_with("https://")) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the address is \"%s\", but must be HOST:PORT, with no scheme", part));
  }
  const size_t colon = part.rfind(':');
  const std::string host = part.substr(0, colon);
  const std::string port = colon == std::string::npos ? "" : part.substr(colon + 1);
  if (!IsNameAndPort(host, port)) return std::set{part};

  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* records = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &records); error != 0) {
    return absl::UnavailableError(
        absl::StrFormat("the name \"%s\" does not resolve: %s", host, gai_strerror(error)));
  }
  std::set<std::string> v4, v6;
  for (const addrinfo* record = records; record != nullptr; record = record->ai_next) {
    char ip[NI_MAXHOST] = {};
    getnameinfo(record->ai_addr, record->ai_addrlen, ip, sizeof(ip), nullptr, 0, NI_NUMERICHOST);
    if (record->ai_family == AF_INET) v4.insert(absl::StrCat(ip, ":", port));
    if (record->ai_family == AF_INET6) v6.insert(absl::StrCat("[", ip, "]:", port));
  }
  freeaddrinfo(records);
  if (v4.size() == 1 && v6.size() == 1) return std::set{part};  // One machine, on either of them.
  return v4.empty() ? v6 : v4;  // Both together would count each machine twice.
}

// Of HOST:PORT. Linux takes the unspecified address for loopback.
bool IsLoopback(std::string_view address) {
  const size_t colon = address.rfind(':');
  if (colon == std::string_view::npos ||
      !std::ranges::all_of(address.substr(colon + 1), absl::ascii_isdigit)) {
    return false;
  }
  std::string_view host = address.substr(0, colon);
  if (absl::ConsumePrefix(&host, "[") && absl::ConsumeSuffix(&host, "]")) {
    in6_addr v6;
    if (inet_pton(AF_INET6, std::string(host).c_str(), &v6) != 1) return false;
    return IN6_IS_ADDR_LOOPBACK(&v6) || IN6_IS_ADDR_UNSPECIFIED(&v6) ||
           (IN6_IS_ADDR_V4MAPPED(&v6) && v6.s6_addr[12] == IN_LOOPBACKNET);
  }
  in_addr v4;
  if (inet_pton(AF_INET, std::string(host).c_str(), &v4) != 1) {
    return absl::EqualsIgnoreCase(host, "localhost");
  }
  return v4.s_addr == INADDR_ANY || ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
}

}  // namespace

bool IsLocal(std::string_view server, const Options& options) {
  if (server.starts_with("unix:") || server.starts_with("unix-abstract:")) return true;
  if (options.use_proxy) return false;
  for (const std::string_view scheme : {"dns:///", "dns:", "ipv4:", "ipv6:"}) {
    if (absl::ConsumePrefix(&server, scheme)) break;
  }
  const std::vector<std::string_view> addresses = absl::StrSplit(server, ',');
  return std::ranges::all_of(addresses, IsLoopback);
}

absl::StatusOr<ReplicaMap> Resolve(const Options& options) {
  const std::string& address = options.address;
  if (address.starts_with("ipv4:") || address.starts_with("ipv6:")) {
    return ReplicaMap{{address, address}};  // Its commas are gRPC's.
  }
  ReplicaMap found;
  for (const std::string_view piece : absl::StrSplit(address, ',', absl::SkipWhitespace())) {
    const std::string part(absl::StripAsciiWhitespace(piece));
    std::set<std::string> servers = {part};
    if (!options.use_proxy) {
      ABSL_ASSIGN_OR_RETURN(servers, ServersAt(part));
    }
    for (const std::string& server : servers) found[server] = part;
  }
  if (!found.empty()) return found;
  return absl::InvalidArgumentError(
      absl::StrFormat("the address is \"%s\", but must be HOST:PORT", address));
}

absl::StatusOr<ReplicaMap::value_type> Pick(const ReplicaMap& replicas, const Options& options) {
  int64_t rank = options.rank.value_or(0);
  const std::string text = FromEnvironment("RANK");
  if (replicas.size() > 1 && !options.rank && !text.empty() && !absl::SimpleAtoi(text, &rank)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("$RANK is \"%s\", but must be a number", text));
  }
  // Some launchers set -1 for a process that is alone.
  return *std::next(replicas.begin(), std::max<int64_t>(rank, 0) % std::ssize(replicas));
}

}  // namespace lossd::client::internal

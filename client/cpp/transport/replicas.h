#ifndef LOSSD_CLIENT_TRANSPORT_REPLICAS_H_
#define LOSSD_CLIENT_TRANSPORT_REPLICAS_H_

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "lossd/client/options.h"

namespace lossd::client::internal {

// From each server's HOST:PORT to the part of the address that led to it. Never empty.
using ReplicaMap = std::map<std::string, std::string>;

// The servers at options.address. Blocks on DNS; UNAVAILABLE if a name does not resolve.
absl::StatusOr<ReplicaMap> Resolve(const Options& options);

// Whether what is sent to one of those servers is sure not to leave this machine.
bool IsLocal(std::string_view server, const Options& options);

// The one for options.rank, or else for $RANK.
absl::StatusOr<ReplicaMap::value_type> Pick(const ReplicaMap& replicas, const Options& options);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TRANSPORT_REPLICAS_H_

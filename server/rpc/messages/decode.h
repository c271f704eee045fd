// Turns the protocol's messages into plain, checked structs.

#ifndef LOSSD_SERVER_RPC_MESSAGES_DECODE_H_
#define LOSSD_SERVER_RPC_MESSAGES_DECODE_H_

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/head.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/objective.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/stores/head_store.h"
#include "lossd/v1/compute.pb.h"
#include "lossd/v1/head.pb.h"

namespace lossd::server {

absl::StatusOr<kernels::DType> DecodeFloatType(std::string_view what, v1::DType dtype);

// `axes` names the `rank` axes, for a message.
absl::Status CheckRank(std::string_view what, const v1::TensorSpec& tensor, int rank,
                       std::string_view axes);

// Its data is null.
absl::StatusOr<kernels::Matrix> DecodeMatrix(std::string_view what, const v1::TensorSpec& tensor,
                                             std::string_view axes);

template <typename T>
absl::StatusOr<std::vector<T>> DecodeArray(std::string_view name, std::string_view bytes) {
  if (bytes.size() % sizeof(T) != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has %d bytes, but must be whole values of %d bytes", name, bytes.size(), sizeof(T)));
  }
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<char*>(values.data()));
  return values;
}

absl::StatusOr<HeadKey> DecodeHeadRef(std::string_view what, const v1::HeadRef& ref);
absl::StatusOr<kernels::HeadSpec> DecodeHeadSpec(const v1::HeadSpec& spec);
void EncodeHead(const HeadKey& key, const kernels::HeadSpec& spec, v1::HeadSpec& out);

// The bytes for Head::norm(); empty if the head has no norm.
absl::StatusOr<std::string> DecodeNormParameters(const v1::PutHeadHeader& header,
                                                 const kernels::HeadSpec& spec);

// For a message that has the field piece_bytes.
absl::StatusOr<int64_t> DecodePieceBytes(const auto& message) {
  if (!message.has_piece_bytes()) return kPieceBytes;
  const int64_t bytes = message.piece_bytes();
  if (bytes >= kMinPieceBytes && bytes <= kMaxPieceBytes) return bytes;
  return absl::InvalidArgumentError(absl::StrFormat("piece_bytes is %d, but must be in [%d, %d]",
                                                    bytes, kMinPieceBytes, kMaxPieceBytes));
}

// For a message that has the field rows: that part of `count` rows, which may be empty.
absl::StatusOr<kernels::Range> DecodeRows(const auto& message, int64_t count) {
  const int64_t begin = message.rows().begin();
  const int64_t end = message.has_rows() ? message.rows().end() : count;
  if (begin >= 0 && begin <= end && end <= count) return kernels::Range{begin, end};
  return absl::InvalidArgumentError(
      absl::StrFormat("rows is [%d, %d), but must be a part of [0, %d)", begin, end, count));
}

// "row_weights" for INPUT_ROW_WEIGHTS.
absl::StatusOr<std::string> DecodeInputName(v1::Input input);

// "jsd" and so on; "unknown" if none is set.
std::string LossName(const v1::Objective& objective);

// The fields of a loss's message that are set. UNIMPLEMENTED for one of a type that the engine's
// options lack.
absl::StatusOr<kernels::NamedOptions> DecodeOptions(const google::protobuf::Message& message);

absl::StatusOr<kernels::Objective> DecodeObjective(const v1::Objective& objective);

// Those that are set, by their fields' names.
absl::StatusOr<std::map<std::string, double, std::less<>>> DecodeDenominators(
    const v1::Denominators& denominators);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_MESSAGES_DECODE_H_

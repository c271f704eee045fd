// Turns the protocol's messages into plain, checked structs.

#ifndef LOSSD_SERVER_RPC_DECODE_H_
#define LOSSD_SERVER_RPC_DECODE_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "lossd/kernels/head.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/objective.h"
#include "lossd/server/call_spec.h"
#include "lossd/server/head_store.h"
#include "lossd/server/state.h"
#include "lossd/v1/compute.pb.h"
#include "lossd/v1/head.pb.h"

namespace lossd::server {

// A newer client's option must not pass as if it had been honoured.
absl::Status RefuseUnknownFields(const google::protobuf::Message& message);

absl::StatusOr<kernels::DType> DecodeFloatType(std::string_view what, v1::DType dtype);
v1::DType EncodeType(kernels::DType dtype);

// Its data is null. `axes` names its two, for a message.
absl::StatusOr<kernels::Matrix> DecodeMatrix(std::string_view what, const v1::TensorSpec& tensor,
                                             std::string_view axes);

absl::StatusOr<HeadKey> DecodeHeadRef(std::string_view what, const v1::HeadRef& ref);
absl::StatusOr<kernels::HeadSpec> DecodeHeadSpec(const v1::HeadSpec& spec);

v1::NormSpec EncodeNorm(const kernels::FinalNorm& norm);

// The bytes for Head::norm(); empty if the head has no norm.
absl::StatusOr<std::string> DecodeNormParameters(const v1::PutHeadHeader& header,
                                                 const kernels::HeadSpec& spec);

// For a message that has the field piece_bytes.
absl::StatusOr<int64_t> DecodePieceBytes(const auto& message) {
  if (!message.has_piece_bytes()) return kPieceBytes;
  const int64_t bytes = message.piece_bytes();
  if (bytes >= kLeastPieceBytes && bytes <= kMostPieceBytes) return bytes;
  return absl::InvalidArgumentError(absl::StrFormat("piece_bytes is %d, but must be in [%d, %d]",
                                                    bytes, kLeastPieceBytes, kMostPieceBytes));
}

// "row_weights" for INPUT_ROW_WEIGHTS.
absl::StatusOr<std::string> DecodeInputName(v1::Input input);

// "jsd" and so on; "unknown" if none is set.
std::string LossName(const v1::Objective& objective);

absl::StatusOr<kernels::Objective> DecodeObjective(const v1::Objective& objective);

// Those that are set, by their fields' names.
std::map<std::string, double, std::less<>> DecodeDenominators(const v1::Denominators& denominators);

// Finds the heads and teachers among those that the tenant may use.
absl::StatusOr<CallSpec> DecodeHeader(const v1::ComputeHeader& header, State& state,
                                      Tenant& tenant);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_DECODE_H_

#ifndef LOSSD_CLIENT_HEADS_FINGERPRINT_H_
#define LOSSD_CLIENT_HEADS_FINGERPRINT_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "lossd/client/tensors/packed_rows.h"
#include "lossd/kernels/api/digest.h"
#include "lossd/v1/head.pb.h"

namespace lossd::client::internal {

// By several threads, if it is large.
absl::StatusOr<kernels::Digest> DigestOf(const PackedRows& tensor);

// The canonical XXH3-128.
std::string Checksum(std::string_view bytes);

// A head's version: 16 bytes of XXH3 over its contents, and all of its spec but the ref.
std::string Fingerprint(const v1::PutHeadHeader& header, const kernels::Digest& weight,
                        std::string_view bias);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_HEADS_FINGERPRINT_H_

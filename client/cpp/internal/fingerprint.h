#ifndef LOSSD_CLIENT_INTERNAL_FINGERPRINT_H_
#define LOSSD_CLIENT_INTERNAL_FINGERPRINT_H_

#include <string>

#include "lossd/client/internal/packed_rows.h"
#include "lossd/v1/head.pb.h"

namespace lossd::client::internal {

// A head's version: 16 bytes of XXH3 over its contents and all of its spec but the ref. It does
// not depend on the weight's row stride. A large weight is hashed by several threads.
std::string Fingerprint(const v1::PutHeadHeader& header, const PackedRows& weight,
                        const PackedRows& bias);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_INTERNAL_FINGERPRINT_H_

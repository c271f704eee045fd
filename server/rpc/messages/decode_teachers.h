// Turns the protocol's messages about teachers into plain, checked structs.

#ifndef LOSSD_SERVER_RPC_MESSAGES_DECODE_TEACHERS_H_
#define LOSSD_SERVER_RPC_MESSAGES_DECODE_TEACHERS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "lossd/server/calls/call_spec.h"
#include "lossd/server/state/state.h"
#include "lossd/server/teachers/teacher.h"
#include "lossd/v1/teacher.pb.h"

namespace lossd::server {

// A teacher of the tenant's own.
absl::StatusOr<Teacher> DecodeTeacherSpec(const v1::TeacherSpec& spec, State& state,
                                          Tenant& tenant);

// Finds the teachers among those that the tenant may use.
absl::StatusOr<std::vector<Lesson>> DecodeLessons(const v1::TeacherTokens& tokens, State& state,
                                                  const Tenant& tenant);

// Adds them to a spec whose hidden states are known.
absl::Status DecodeTeacherStates(const v1::TeacherStates& states, State& state,
                                 const Tenant& tenant, CallSpec& spec);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_MESSAGES_DECODE_TEACHERS_H_

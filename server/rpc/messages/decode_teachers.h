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

// These two look among the teachers that the tenant may use.
absl::StatusOr<TeacherPtr> FindTeacher(const v1::TeacherRef& ref, State& state,
                                       const Tenant& tenant);
absl::StatusOr<std::vector<TeacherPtr>> FindTeachers(const v1::TeacherTokens& tokens, State& state,
                                                     const Tenant& tenant);

// `teachers` are those that `tokens` names.
absl::StatusOr<std::vector<TeacherQuery>> DecodeQueries(const v1::TeacherTokens& tokens,
                                                        const std::vector<TeacherPtr>& teachers);

// Adds them to a spec: as its own head and hidden states if it scores a teacher, and otherwise as
// the teachers of its hidden states, whose shape must be known.
absl::Status DecodeTeacherStates(const v1::TeacherStates& states, State& state,
                                 const Tenant& tenant, CallSpec& spec);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_MESSAGES_DECODE_TEACHERS_H_

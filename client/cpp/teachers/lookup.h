#ifndef LOSSD_CLIENT_TEACHERS_LOOKUP_H_
#define LOSSD_CLIENT_TEACHERS_LOOKUP_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/client/transport/connections.h"
#include "lossd/v1/teacher.pb.h"

namespace lossd::client::internal {

// Names that very version.
v1::TeacherRef RefOf(const v1::TeacherSpec& spec);

// Asks for a name, and perhaps a version, until it is there. After `until`: NOT_FOUND, or
// FAILED_PRECONDITION if the name has only other versions.
absl::StatusOr<v1::TeacherInfo> FindTeacher(Connections& connections, const v1::TeacherRef& ref,
                                            absl::Time until, const Deadline& deadline);

// Until the server has them all, or the deadline. NOT_FOUND at once if one has been dropped.
absl::Status AwaitTeachers(Connections& connections, const v1::TeacherTokens& tokens,
                           const Deadline& deadline);

// Adds the teachers' names to a DEADLINE_EXCEEDED.
absl::Status WhileWaitingFor(const v1::TeacherTokens& tokens, absl::Status status);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TEACHERS_LOOKUP_H_

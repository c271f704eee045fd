#ifndef LOSSD_CLIENT_TEACHERS_READING_H_
#define LOSSD_CLIENT_TEACHERS_READING_H_

#include "absl/status/status.h"
#include "lossd/client/teacher.h"
#include "lossd/client/tensor.h"
#include "lossd/client/transport/connections.h"

namespace lossd::client::internal {

// As in Client. Each connection takes some of the rows, or of the sequences.
absl::Status ReadTeacherHead(Connections& connections, const v1::TeacherInfo& teacher,
                             const TeacherHead& target);
absl::Status ReadTeacherStates(Connections& connections, const TeacherTokens& tokens,
                               const MutableTensorView& target);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TEACHERS_READING_H_

#ifndef LOSSD_CLIENT_TEACHERS_STATES_PUT_H_
#define LOSSD_CLIENT_TEACHERS_STATES_PUT_H_

#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/client/heads/head_source.h"
#include "lossd/client/teacher.h"
#include "lossd/client/teachers/teach_stream.h"

namespace lossd::client::internal {

// As in TeacherPut.
class StatesPut {
 public:
  StatesPut(v1::TeacherSpec spec, const HeadSource& head);

  // One that is open, and has no deadline.
  static absl::StatusOr<std::shared_ptr<StatesPut>> Begin(Connections& connections,
                                                          v1::TeacherSpec spec, HeadSource& head);

  absl::Status Check(const StoredSequence& sequence) const;

  // One attempt, which starts afresh.
  absl::Status Open(Connections& connections, const Deadline& deadline);

  absl::Status Add(const StoredSequence& sequence);
  absl::Status Commit();
  void Cancel() { stream_->Cancel(); }

 private:
  v1::TeacherSpec spec_;
  v1::TensorSpec weight_;
  std::shared_ptr<TeachStream> stream_;
};

// As in Client.
absl::Status PutTeacher(Connections& connections, v1::TeacherSpec spec, HeadSource& head,
                        std::span<const StoredSequence> sequences);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TEACHERS_STATES_PUT_H_

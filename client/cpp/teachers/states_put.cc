#include "lossd/client/teachers/states_put.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/client/teacher_put.h"
#include "lossd/client/tensors/views.h"

namespace lossd::client::internal {

StatesPut::StatesPut(v1::TeacherSpec spec, const HeadSource& head)
    : spec_(std::move(spec)), weight_(head.spec().weight()) {
  *spec_.mutable_head() = head.spec().ref();
  spec_.set_stored(true);
}

absl::StatusOr<std::shared_ptr<StatesPut>> StatesPut::Begin(Connections& connections,
                                                            v1::TeacherSpec spec,
                                                            HeadSource& head) {
  auto put = std::make_shared<StatesPut>(std::move(spec), head);
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections.Begin());
  ABSL_RETURN_IF_ERROR(connections.Retry(deadline, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(head.Restore(connections, deadline));
    return put->Open(connections, connections.Unlimited());
  }));
  return put;
}

absl::Status StatesPut::Check(const StoredSequence& sequence) const {
  ABSL_ASSIGN_OR_RETURN(const auto ids, CopyIntegers("token_ids", sequence.token_ids));
  if (sequence.token_ids.shape.size() != 1 || ids.empty()) {
    return absl::InvalidArgumentError("token_ids must be [tokens], and not empty");
  }
  const int64_t vocab = spec_.has_input_vocab() ? spec_.input_vocab() : weight_.shape(0);
  if (const auto [least, most] = std::ranges::minmax(ids); least < 0 || most >= vocab) {
    return absl::InvalidArgumentError(
        absl::StrFormat("token_ids has a token outside [0, %d)", vocab));
  }
  const std::array<int64_t, 2> shape = {std::ssize(ids), weight_.shape(1)};
  return CheckFloats("a sequence", sequence.states, shape, weight_.dtype());
}

absl::Status StatesPut::Open(Connections& connections, const Deadline& deadline) {
  stream_.reset();
  ABSL_ASSIGN_OR_RETURN(stream_, TeachStream::Open(connections, spec_, deadline));
  return absl::OkStatus();
}

absl::Status StatesPut::Add(const StoredSequence& sequence) {
  ABSL_RETURN_IF_ERROR(Check(sequence));
  ABSL_ASSIGN_OR_RETURN(const auto ids, CopyIntegers("token_ids", sequence.token_ids));
  ABSL_RETURN_IF_ERROR(
      stream_->WriteStates(std::vector<int32_t>(ids.begin(), ids.end()), sequence.states));
  if (stream_->takes_writes()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(stream_->Read().status());
  return absl::FailedPreconditionError("the put has been committed, and takes no more states");
}

absl::Status StatesPut::Commit() {
  v1::TeachRequest request;
  request.mutable_commit();
  ABSL_RETURN_IF_ERROR(stream_->Write(request));
  return stream_->Read().status();
}

absl::Status PutTeacher(Connections& connections, v1::TeacherSpec spec, HeadSource& head,
                        std::span<const StoredSequence> sequences) {
  StatesPut put(std::move(spec), head);
  for (const StoredSequence& sequence : sequences) ABSL_RETURN_IF_ERROR(put.Check(sequence));
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections.Begin());
  return connections.Retry(deadline, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(head.Restore(connections, deadline));
    ABSL_RETURN_IF_ERROR(put.Open(connections, deadline));
    for (const StoredSequence& sequence : sequences) ABSL_RETURN_IF_ERROR(put.Add(sequence));
    return put.Commit();
  });
}

}  // namespace lossd::client::internal

namespace lossd::client {

absl::Status TeacherPut::Add(const StoredSequence& sequence) const { return put_->Add(sequence); }
absl::Status TeacherPut::Commit() const { return put_->Commit(); }
void TeacherPut::Cancel() const { put_->Cancel(); }

}  // namespace lossd::client

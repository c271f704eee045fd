#include "lossd/client/teachers/teach_stream.h"

#include <algorithm>
#include <stop_token>
#include <utility>

#include "lossd/client/stop.h"
#include "lossd/client/teacher_session.h"
#include "lossd/client/tensors/packed_rows.h"
#include "lossd/client/tensors/views.h"
#include "lossd/client/transport/fork.h"

namespace lossd::client::internal {
namespace {

constexpr int64_t kStatesPieceBytes = 4 * kPieceBytes;

}  // namespace

TeachStream::TeachStream(Connections& connections, const Deadline& deadline)
    : rpc_(connections, deadline), stream_(rpc_.stub().Teach(rpc_.context())) {}

absl::StatusOr<std::shared_ptr<TeachStream>> TeachStream::Open(Connections& connections,
                                                               const v1::TeacherSpec& spec,
                                                               const Deadline& deadline) {
  const std::shared_ptr<TeachStream> stream(new TeachStream(connections, deadline),
                                            DeleteUnlessForked());
  v1::TeachRequest request;
  *request.mutable_spec() = spec;
  ABSL_RETURN_IF_ERROR(stream->Write(request));
  ABSL_ASSIGN_OR_RETURN(const auto first, stream->Read());
  if (!first) return absl::UnavailableError("the server ended the stream");
  return stream;
}

TeachStream::~TeachStream() {
  rpc_.Cancel();
  if (!end_) stream_->Finish();
}

absl::StatusOr<std::optional<v1::TeachResponse>> TeachStream::Read() {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  const std::stop_callback stopping(StopScope::Current(), [this] { rpc_.Cancel(); });
  if (v1::TeachResponse response; stream_->Read(&response)) return response;
  absl::MutexLock lock(mu_);
  if (!end_) end_ = rpc_.ToStatus(stream_->Finish());
  ABSL_RETURN_IF_ERROR(*end_);
  return std::nullopt;
}

absl::Status TeachStream::Write(const v1::TeachRequest& request) {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  const std::stop_callback stopping(StopScope::Current(), [this] { rpc_.Cancel(); });
  absl::MutexLock lock(mu_);
  if (end_ || !stream_->Write(request)) takes_writes_ = false;
  return absl::OkStatus();
}

absl::Status TeachStream::WriteStates(std::span<const int32_t> token_ids, const TensorView& states,
                                      std::span<const int32_t> scored) {
  ABSL_RETURN_IF_ERROR(CheckFloats("states", states));
  const PackedRows packed(states);
  Lender lender;
  for (int64_t offset = 0; offset < packed.bytes(); offset += kStatesPieceBytes) {
    ABSL_ASSIGN_OR_RETURN(
        const absl::Cord data,
        packed.Read(offset, std::min(kStatesPieceBytes, packed.bytes() - offset), lender));
    v1::TeachRequest request;
    v1::StatesPiece& piece = *request.mutable_states();
    if (offset == 0) {
      piece.mutable_token_ids()->Add(token_ids.begin(), token_ids.end());
      piece.mutable_scored()->Add(scored.begin(), scored.end());
    }
    piece.set_data(data);
    ABSL_RETURN_IF_ERROR(Write(request));
  }
  return absl::OkStatus();
}

}  // namespace lossd::client::internal

namespace lossd::client {

absl::StatusOr<v1::Work> TeacherSession::Receive() const {
  ABSL_ASSIGN_OR_RETURN(auto response, stream_->Read());
  if (!response) return absl::UnavailableError("the server ended the stream");
  return std::move(*response->mutable_work());
}

absl::Status TeacherSession::Pull(int64_t max_tokens) const {
  v1::TeachRequest request;
  request.mutable_pull()->set_max_tokens(max_tokens);
  return stream_->Write(request);
}

absl::Status TeacherSession::SendStates(std::span<const int32_t> token_ids,
                                        const TensorView& states,
                                        std::span<const int32_t> scored) const {
  return stream_->WriteStates(token_ids, states, scored);
}

absl::Status TeacherSession::SendFailure(std::span<const int32_t> token_ids,
                                         std::string_view reason,
                                         std::span<const int32_t> scored) const {
  v1::TeachRequest request;
  request.mutable_failure()->mutable_token_ids()->Add(token_ids.begin(), token_ids.end());
  request.mutable_failure()->mutable_scored()->Add(scored.begin(), scored.end());
  request.mutable_failure()->set_reason(reason);
  return stream_->Write(request);
}

}  // namespace lossd::client

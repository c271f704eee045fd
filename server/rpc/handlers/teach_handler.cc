// A teacher worker's stream.

#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/messages/decode.h"
#include "lossd/server/rpc/messages/decode_teachers.h"
#include "lossd/server/teachers/teacher_session.h"

namespace lossd::server {
namespace {

class TeachStream final : public TeachHandler {
 public:
  explicit TeachStream(HandlerContext context) : context_(std::move(context)) {}

  absl::Status OnMessage(Request request) override {
    if (request.has_spec() == (session_ != nullptr)) {
      return absl::InvalidArgumentError("the spec must be the first message, and no other");
    }
    if (request.has_spec()) return Register(request.spec());
    if (request.has_pull()) return session_->Pull(request.pull().max_tokens());
    if (request.has_failure()) {
      const auto& ids = request.failure().token_ids();
      return session_->Fail({ids.begin(), ids.end()}, request.failure().reason());
    }
    if (!request.has_states()) return absl::InvalidArgumentError("the message is empty");
    if (const auto& ids = request.states().token_ids(); !ids.empty()) {
      ABSL_RETURN_IF_ERROR(session_->Begin({ids.begin(), ids.end()}));
    }
    context_.metrics.CountReceived(request.states().data().size());
    return session_->Append(request.states().data());
  }

  absl::Status OnInputEnd() override {
    if (!session_) {
      return absl::InvalidArgumentError("the stream ended before its spec");
    }
    ended_ = true;
    return session_->CheckBetweenSequences();
  }

  absl::StatusOr<Move> Poll() override {
    if (!session_) return Move{};
    Response response;
    if (!std::exchange(told_registered_, true)) {
      response.mutable_registered();
      return Move{std::move(response)};
    }
    if (ended_) return Move{.done = true};
    const std::optional<std::vector<Tokens>> work = session_->TakeWork();
    if (!work) return Move{};
    for (const Tokens& tokens : *work) {
      response.mutable_work()->add_sequences()->mutable_token_ids()->Assign(tokens.begin(),
                                                                            tokens.end());
    }
    return Move{std::move(response)};
  }

  absl::Status status() const override { return session_ ? session_->status() : absl::OkStatus(); }

  std::optional<absl::Time> client_deadline() const override {
    return session_ ? std::optional(session_->deadline(context_.state.options)) : std::nullopt;
  }

  void OnEnd(const absl::Status& status) override {
    LOG_IF(INFO, session_ != nullptr)
        << "a worker of the teacher " << Quote(name_)
        << " has left: " << status.ToString(absl::StatusToStringMode::kWithNoExtraData);
  }

 private:
  absl::Status Register(const v1::TeacherSpec& spec) {
    ABSL_RETURN_IF_ERROR(context_.state.CheckNotDraining());
    ABSL_ASSIGN_OR_RETURN(Teacher teacher,
                          DecodeTeacherSpec(spec, context_.state, context_.tenant));
    ABSL_ASSIGN_OR_RETURN(
        session_, TeacherSession::Open(context_.state.teachers, std::move(teacher), context_.wake));
    name_ = spec.name();
    LOG(INFO) << "a worker of the teacher " << Quote(name_) << " has joined";
    return absl::OkStatus();
  }

  HandlerContext context_;
  std::unique_ptr<TeacherSession> session_;
  std::string name_;
  bool told_registered_ = false;
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<TeachHandler> NewTeachHandler(HandlerContext context) {
  return std::make_unique<TeachStream>(std::move(context));
}

}  // namespace lossd::server

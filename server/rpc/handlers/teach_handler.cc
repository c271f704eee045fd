// A teacher worker's stream, or one that puts a stored teacher's states.

#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "lossd/server/base/names.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/messages/decode.h"
#include "lossd/server/rpc/messages/decode_teachers.h"
#include "lossd/server/teachers/states_put.h"
#include "lossd/server/teachers/teacher_session.h"

namespace lossd::server {
namespace {

class TeachStream final : public TeachHandler {
 public:
  explicit TeachStream(HandlerContext context) : context_(std::move(context)) {}

  absl::Status OnMessage(Request request) override {
    if (request.has_spec() == (session_ || put_)) {
      return absl::InvalidArgumentError("the spec must be the first message, and no other");
    }
    if (request.has_spec()) return Register(request.spec());
    if (put_) return Store(request);
    if (request.has_commit()) return absl::InvalidArgumentError("only stored states are committed");
    if (request.has_pull()) return session_->Pull(request.pull().max_tokens());
    if (request.has_failure()) {
      const auto& ids = request.failure().token_ids();
      ABSL_ASSIGN_OR_RETURN(ScoredTokens scored,
                            ScoredTokens::Create(request.failure().scored(), ids.size()));
      return session_->Fail({ids.begin(), ids.end()}, std::move(scored),
                            request.failure().reason());
    }
    if (!request.has_states()) return absl::InvalidArgumentError("the message is empty");
    return Receive(request.states(), *session_);
  }

  absl::Status OnInputEnd() override {
    if (ended_) return absl::OkStatus();
    if (put_)
      return absl::InvalidArgumentError("the stream ended without a commit, so nothing was stored");
    if (!session_) {
      return absl::InvalidArgumentError("the stream ended before its spec");
    }
    ended_ = true;
    return session_->CheckBetweenSequences();
  }

  absl::StatusOr<Move> Poll() override {
    if (!session_ && !put_) return Move{};
    Response response;
    if (!std::exchange(told_registered_, true)) {
      response.mutable_registered();
      return Move{std::move(response)};
    }
    if (ended_) return Move{.done = true};
    if (put_) return Move{};
    const std::optional<std::vector<TeacherQuery>> work = session_->TakeWork();
    if (!work) return Move{};
    for (const auto& [teacher, tokens, scored] : *work) {
      v1::TeacherSequence& sequence = *response.mutable_work()->add_sequences();
      sequence.mutable_token_ids()->Assign(tokens.begin(), tokens.end());
      sequence.mutable_scored()->Assign(scored.bounds().begin(), scored.bounds().end());
    }
    return Move{std::move(response)};
  }

  absl::Status status() const override { return session_ ? session_->status() : absl::OkStatus(); }

  std::optional<absl::Time> client_deadline() const override {
    if (put_) return stored_at_ + context_.state.options.open_call_timeout;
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
    if (teacher.stored) return OpenPut(teacher);
    const auto open = [&] {
      return TeacherSession::Open(context_.state.teachers, teacher, context_.wake);
    };
    ABSL_ASSIGN_OR_RETURN(session_,
                          context_.state.WithRoom(context_.tenant, 0, /*on_device=*/false, open));
    name_ = spec.name();
    LOG(INFO) << "a worker of the teacher " << Quote(name_) << " has joined";
    return absl::OkStatus();
  }

  absl::Status OpenPut(const Teacher& teacher) {
    State& state = context_.state;
    Tenant& tenant = context_.tenant;
    const auto reserve = [&state, &tenant](int64_t bytes) {
      return state.WithRoom(tenant, bytes, /*on_device=*/false,
                            [&] { return tenant.quota.ReserveWithoutParent(bytes, "a sequence"); });
    };
    const auto open = [&] { return StatesPut::Open(state.teachers, teacher, reserve); };
    ABSL_ASSIGN_OR_RETURN(put_, state.WithRoom(tenant, 0, /*on_device=*/false, open));
    stored_at_ = absl::Now();
    return absl::OkStatus();
  }

  absl::Status Store(const Request& request) {
    stored_at_ = absl::Now();
    if (!ended_ && request.has_states()) return Receive(request.states(), *put_);
    if (std::exchange(ended_, true) || !request.has_commit()) {
      return absl::InvalidArgumentError("a stored teacher takes states, and then one commit");
    }
    return put_->Commit();
  }

  absl::Status Receive(const v1::StatesPiece& piece, auto& receiver) {
    if (const auto& ids = piece.token_ids(); !ids.empty()) {
      ABSL_ASSIGN_OR_RETURN(ScoredTokens scored, ScoredTokens::Create(piece.scored(), ids.size()));
      ABSL_RETURN_IF_ERROR(receiver.Begin({ids.begin(), ids.end()}, std::move(scored)));
    }
    context_.metrics.CountReceived(piece.data().size());
    return receiver.Append(piece.data());
  }

  HandlerContext context_;
  std::unique_ptr<TeacherSession> session_;  // At most one of these two is set.
  std::unique_ptr<StatesPut> put_;
  absl::Time stored_at_;
  std::string name_;
  bool told_registered_ = false;
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<TeachHandler> NewTeachHandler(HandlerContext context) {
  return std::make_unique<TeachStream>(std::move(context));
}

}  // namespace lossd::server

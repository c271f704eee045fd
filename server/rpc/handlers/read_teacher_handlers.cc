// The streams that read a teacher's head and its states.

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lossd/server/base/download.h"
#include "lossd/server/calls/states_read.h"
#include "lossd/server/rpc/handlers/call_report.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/messages/decode.h"
#include "lossd/server/rpc/messages/decode_teachers.h"

namespace lossd::server {
namespace {

// What the two have in common: the right, which must last as long as the read; a limit on its
// time, since a slow reader never trips the idle timeout; and being reported as a call is.
template <typename Base>
class TeacherRead : public Base {
 public:
  absl::Status status() const final {
    for (const TeacherPtr& teacher : teachers_) {
      ABSL_RETURN_IF_ERROR(context_.state.access.CheckMayReadTeacher(
          context_.tenant.name, teacher->owner, teacher->name));
    }
    const absl::Duration limit = context_.state.options.open_call_timeout;
    if (!ready_at_ || absl::Now() <= *ready_at_ + limit) return absl::OkStatus();
    return absl::DeadlineExceededError(absl::StrFormat(
        "the client has been reading for %s, which is all that --open_call_timeout allows",
        absl::FormatDuration(limit)));
  }

  std::optional<absl::Time> client_deadline() const final { return absl::InfiniteFuture(); }

  void OnEnd(const absl::Status& status) final {
    context_.metrics.CountCall(label_, status);
    if (status.ok()) context_.metrics.ObserveSend(absl::Now() - *ready_at_);
    LogCall("read", label_, context_.tenant, status);
  }

 protected:
  TeacherRead(HandlerContext context, std::string label)
      : context_(std::move(context)), label_(std::move(label)) {}

  absl::Status Begin(std::vector<TeacherPtr> teachers) {
    teachers_ = std::move(teachers);
    ABSL_RETURN_IF_ERROR(status());
    return context_.state.CheckNotDraining();
  }

  HandlerContext context_;
  std::optional<absl::Time> ready_at_;  // When there was nothing more to wait for.

 private:
  const std::string label_;
  std::vector<TeacherPtr> teachers_;  // They keep their heads in memory.
};

class HeadStream final : public TeacherRead<ReadTeacherHeadHandler> {
 public:
  explicit HeadStream(HandlerContext context)
      : TeacherRead(std::move(context), "read_teacher_head") {}

  absl::Status OnMessage(Request request) override {
    ABSL_ASSIGN_OR_RETURN(piece_bytes_, DecodePieceBytes(request));
    ABSL_ASSIGN_OR_RETURN(const TeacherPtr teacher,
                          FindTeacher(request.teacher(), context_.state, context_.tenant));
    ABSL_RETURN_IF_ERROR(Begin({teacher}));
    const kernels::Head& head = *teacher->head;
    const kernels::HeadSpec& spec = head.spec();
    ABSL_ASSIGN_OR_RETURN(const kernels::Range rows, DecodeRows(request, spec.vocab));
    constexpr kernels::DType kFloat32 = kernels::DType::kFloat32;
    if (spec.norm) norm_ = {{head.norm(), kFloat32, 2, spec.hidden}, kFloat32};
    if (spec.has_bias) bias_ = {{head.bias() + rows.begin, kFloat32, rows.size(), 1}, kFloat32};
    weight_ = {head.weight().Rows(rows.begin, rows.size()), spec.dtype};
    for (Download* part : {&norm_, &bias_, &weight_}) part->SetAllReady();
    ready_at_ = absl::Now();
    return absl::OkStatus();
  }

  absl::StatusOr<Move> Poll() override {
    Response response;
    if (norm_.has_piece()) {
      ABSL_ASSIGN_OR_RETURN(const absl::Cord norm, Next(norm_, /*bytes=*/INT64_MAX));
      response.set_norm(std::string(norm));
    } else if (bias_.has_piece()) {
      ABSL_ASSIGN_OR_RETURN(const absl::Cord bias, Next(bias_, piece_bytes_));
      response.set_bias(bias);
    } else if (weight_.has_piece()) {
      ABSL_ASSIGN_OR_RETURN(const absl::Cord weight, Next(weight_, piece_bytes_));
      response.set_weight(weight);
    } else {
      return Move{.done = true};
    }
    return Move{std::move(response)};
  }

 private:
  absl::StatusOr<absl::Cord> Next(Download& part, int64_t bytes) {
    ABSL_ASSIGN_OR_RETURN(absl::Cord data, part.Take(bytes).Read(*context_.state.backend));
    context_.metrics.CountSent(data.size());
    return data;
  }

  int64_t piece_bytes_ = 0;
  Download norm_;
  Download bias_;
  Download weight_;
};

class StatesStream final : public TeacherRead<ReadTeacherStatesHandler> {
 public:
  explicit StatesStream(HandlerContext context)
      : TeacherRead(std::move(context), "read_teacher_states") {}

  absl::Status OnMessage(Request request) override {
    ABSL_ASSIGN_OR_RETURN(piece_bytes_, DecodePieceBytes(request));
    ABSL_ASSIGN_OR_RETURN(const std::vector<TeacherPtr> teachers,
                          FindTeachers(request.tokens(), context_.state, context_.tenant));
    ABSL_RETURN_IF_ERROR(Begin(teachers));
    ABSL_ASSIGN_OR_RETURN(std::vector<TeacherQuery> queries,
                          DecodeQueries(request.tokens(), teachers));
    ABSL_ASSIGN_OR_RETURN(read_, StatesRead::Open(context_.state, context_.tenant,
                                                  std::move(queries), context_.wake));
    return absl::OkStatus();
  }

  absl::StatusOr<Move> Poll() override {
    if (!ready_at_) {
      const std::optional<absl::StatusOr<absl::Duration>> answer = read_->answer();
      if (!answer) return Move{};
      ABSL_RETURN_IF_ERROR(answer->status());
      context_.metrics.ObserveTeacherWait(**answer);
      ready_at_ = absl::Now();
    }
    if (read_->all_taken()) return Move{.done = true};
    const auto piece = std::make_shared<const StatesRead::Piece>(read_->Take(piece_bytes_));
    context_.metrics.CountSent(piece->bytes.size());
    Response response;
    response.set_data(piece->bytes);
    return Move{.send = std::move(response), .held = piece};
  }

 private:
  int64_t piece_bytes_ = 0;
  std::optional<StatesRead> read_;
};

}  // namespace

std::unique_ptr<ReadTeacherHeadHandler> NewReadTeacherHeadHandler(HandlerContext context) {
  return std::make_unique<HeadStream>(std::move(context));
}

std::unique_ptr<ReadTeacherStatesHandler> NewReadTeacherStatesHandler(HandlerContext context) {
  return std::make_unique<StatesStream>(std::move(context));
}

}  // namespace lossd::server

#include "lossd/client/teachers/reading.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "lossd/client/teachers/lookup.h"
#include "lossd/client/teachers/sequences.h"
#include "lossd/client/tensors/packed_rows.h"
#include "lossd/client/tensors/views.h"
#include "lossd/client/transport/holds.h"
#include "lossd/client/transport/retry.h"
#include "lossd/client/transport/rpc.h"
#include "lossd/kernels/api/checks.h"

namespace lossd::client::internal {
namespace {

absl::Status CheckTarget(const TeacherTokens& tokens, const v1::TeacherTokens& read,
                         const MutableTensorView& target) {
  std::vector<int64_t> shape = target.shape;
  for (const v1::TeacherSequence& sequence : read.sequences()) {
    const v1::TeacherRef& ref = read.teachers(sequence.teacher());
    const auto reader = std::ranges::find_if(tokens.teachers, [&](const Teacher& teacher) {
      const v1::TeacherSpec& spec = teacher.info().spec();
      return spec.name() == ref.name() && spec.version() == ref.version();
    });
    const v1::TensorSpec& weight = reader->info().head().weight();
    shape.back() = weight.shape(1);
    ABSL_RETURN_IF_ERROR(CheckFloats("states", target, shape, weight.dtype()));
  }
  return absl::OkStatus();
}

absl::Status CheckPart(std::string_view name, const std::optional<MutableTensorView>& view,
                       bool exists, std::span<const int64_t> shape, v1::DType dtype) {
  if (view.has_value() != exists) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a view for the %s is needed if the teacher has one, and only then", name));
  }
  return view ? CheckFloats(name, *view, shape, dtype) : absl::OkStatus();
}

// Until it gets through, even if the server must first get the teachers back, as after a restart.
absl::Status Read(Connections& connections, const v1::TeacherTokens& tokens,
                  const Deadline& deadline, absl::FunctionRef<absl::Status()> attempt) {
  connections.holds().Renew(deadline);
  absl::Status status = connections.Retry(deadline, attempt);
  for (Restores restores(connections); IsMissing(status) && restores.Again();) {
    ABSL_RETURN_IF_ERROR(AwaitTeachers(connections, tokens, deadline));
    status = connections.Retry(deadline, attempt);
  }
  return WhileWaitingFor(tokens, status);
}

}  // namespace

absl::Status ReadTeacherHead(Connections& connections, const v1::TeacherInfo& teacher,
                             const TeacherHead& target) {
  const v1::HeadSpec& head = teacher.head();
  const std::array<int64_t, 2> shape = {head.weight().shape(0), head.weight().shape(1)};
  ABSL_RETURN_IF_ERROR(CheckFloats("weight", target.weight, shape, head.weight().dtype()));
  ABSL_RETURN_IF_ERROR(
      CheckPart("bias", target.bias, head.has_bias(), {shape.data(), 1}, v1::D_TYPE_FLOAT32));
  ABSL_RETURN_IF_ERROR(CheckPart("norm", target.norm, head.has_norm(),
                                 std::array<int64_t, 2>{2, shape[1]}, v1::D_TYPE_FLOAT32));
  const PackedRows weight(target.weight);
  const PackedRows bias = target.bias ? PackedRows(*target.bias) : PackedRows();
  const PackedRows norm = target.norm ? PackedRows(*target.norm) : PackedRows();
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections.Begin());
  v1::TeacherTokens named;
  *named.add_teachers() = RefOf(teacher.spec());
  return OverThePool(connections, shape[0], weight.bytes(), [&](const v1::RowRange& rows) {
    v1::ReadTeacherHeadRequest request;
    *request.mutable_teacher() = named.teachers(0);
    *request.mutable_rows() = rows;
    request.set_piece_bytes(kDownloadPieceBytes);
    const auto rows_of = [&](const PackedRows& tensor) {
      const int64_t row_bytes = tensor.bytes() / shape[0];
      return Filling(tensor, rows.begin() * row_bytes, rows.end() * row_bytes);
    };
    return Read(connections, named, deadline, [&]() -> absl::Status {
      const bool first = rows.begin() == 0;
      std::array parts = {rows_of(weight), rows_of(bias),
                          Filling(norm, 0, first ? norm.bytes() : 0)};
      const auto take = [&](const v1::ReadTeacherHeadResponse& piece) -> absl::Status {
        ABSL_RETURN_IF_ERROR(parts[0].Add(piece.weight()));
        ABSL_RETURN_IF_ERROR(parts[1].Add(piece.bias()));
        return first ? parts[2].Add(absl::Cord(piece.norm())) : absl::OkStatus();
      };
      absl::Status status =
          CallReader(connections, &Stub::ReadTeacherHead, request, deadline, take);
      for (const Filling& part : parts) status.Update(part.CheckComplete());
      return status;
    });
  });
}

absl::Status ReadTeacherStates(Connections& connections, const TeacherTokens& tokens,
                               const MutableTensorView& target) {
  ABSL_ASSIGN_OR_RETURN(const Sequences sequences, Sequences::Pack(tokens));
  const v1::TeacherTokens all = sequences.All();
  ABSL_RETURN_IF_ERROR(CheckFloats("states", target));
  RowSelection rows = sequences.Scored();
  if (tokens.scored && CountRows(target) == rows.size()) rows = RowSelection::All(rows.size());
  ABSL_RETURN_IF_ERROR(
      kernels::CheckEntries("states", CountRows(target), rows.all_rows(), "token"));
  ABSL_RETURN_IF_ERROR(CheckTarget(tokens, all, target));
  const PackedRows packed(target, std::move(rows));
  if (packed.bytes() == 0) return packed.Write(0, {});

  std::vector<int64_t> starts = {0};  // In bytes.
  for (const v1::TeacherSequence& sequence : all.sequences()) {
    const int64_t row_bytes = target.shape.back() * SizeOf(target.dtype);
    starts.push_back(starts.back() + CountScored(sequence) * row_bytes);
  }
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections.Begin());
  return OverThePool(connections, all.sequences_size(), packed.bytes(), [&](const auto& some) {
    v1::ReadTeacherStatesRequest request;
    request.set_piece_bytes(kDownloadPieceBytes);
    v1::TeacherTokens& part = *request.mutable_tokens();
    *part.mutable_teachers() = all.teachers();
    const auto first = all.sequences().begin();
    part.mutable_sequences()->Add(first + some.begin(), first + some.end());
    const auto attempt = [&]() -> absl::Status {
      Filling states(packed, starts[some.begin()], starts[some.end()]);
      ABSL_RETURN_IF_ERROR(CallReader(connections, &Stub::ReadTeacherStates, request, deadline,
                                      [&](const auto& piece) { return states.Add(piece.data()); }));
      return states.CheckComplete();
    };
    return Read(connections, part, deadline, attempt);
  });
}

}  // namespace lossd::client::internal

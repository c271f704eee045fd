#include "lossd/client/teachers/states.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "lossd/client/teachers/lookup.h"
#include "lossd/client/teachers/sequences.h"
#include "lossd/client/tensors/packed_rows.h"
#include "lossd/client/tensors/views.h"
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

}  // namespace

absl::Status ReadTeacherStates(Connections& connections, const TeacherTokens& tokens,
                               const MutableTensorView& target) {
  ABSL_ASSIGN_OR_RETURN(const Sequences sequences, Sequences::Pack(tokens));
  const v1::TeacherTokens all = sequences.All();
  ABSL_RETURN_IF_ERROR(CheckFloats("states", target));
  ABSL_RETURN_IF_ERROR(
      kernels::CheckEntries("states", CountRows(target), sequences.entries(), "token"));
  ABSL_RETURN_IF_ERROR(CheckTarget(tokens, all, target));
  const PackedRows packed(target, sequences.Unpadded());
  if (packed.bytes() == 0) return packed.Write(0, {});

  std::vector<int64_t> starts = {0};  // In bytes.
  for (const v1::TeacherSequence& sequence : all.sequences()) {
    const int64_t row_bytes = target.shape.back() * SizeOf(target.dtype);
    starts.push_back(starts.back() + sequence.token_ids_size() * row_bytes);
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
    const absl::Status status = AgainIfTeachersAreLost(
        connections, part, deadline, [&] { return connections.Retry(deadline, attempt); });
    return WhileWaitingFor(part, status);
  });
}

}  // namespace lossd::client::internal

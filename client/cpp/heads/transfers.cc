#include "lossd/client/heads/transfers.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <optional>
#include <span>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/client/teachers/lookup.h"
#include "lossd/client/tensors/views.h"
#include "lossd/client/transport/rpc.h"

namespace lossd::client::internal {
namespace {

// Nothing waits for a head's first rows, so its pieces can be larger than a call's.
constexpr int64_t kHeadPieceBytes = 4 * kPieceBytes;

constexpr absl::Duration kClaimPause = absl::Milliseconds(10);

// Whether this client must upload. Waits while another does.
absl::StatusOr<bool> Claim(Connections& connections, const v1::HeadRef& ref,
                           const Deadline& deadline) {
  v1::ClaimHeadRequest request;
  *request.mutable_ref() = ref;
  do {
    ABSL_ASSIGN_OR_RETURN(const auto answer,
                          CallUnary(connections, &Stub::ClaimHead, request, deadline));
    if (answer.complete() || answer.granted()) return !answer.complete();
  } while (deadline.At(deadline.time - kClaimPause).Pause(kClaimPause));
  return absl::DeadlineExceededError(absl::StrFormat(
      "another client's upload of the head \"%s\" outlasted the timeout", ref.name()));
}

absl::Status CheckPart(std::string_view name, const std::optional<MutableTensorView>& view,
                       bool exists, std::span<const int64_t> shape, v1::DType dtype) {
  if (view.has_value() != exists) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a view for the %s is needed if the teacher has one, and only then", name));
  }
  return view ? CheckFloats(name, *view, shape, dtype) : absl::OkStatus();
}

}  // namespace

absl::Status PutHead(Connections& connections, const v1::PutHeadHeader& header,
                     const PackedRows& weight, const PackedRows& bias, const Deadline& deadline,
                     const std::function<void(int64_t)>& progress) {
  const int64_t vocab = header.spec().weight().shape(0);
  std::atomic<bool> complete = false;
  const auto put_rows = [&](const v1::RowRange& rows) -> absl::Status {
    Lender lender;
    Rpc rpc(connections, deadline);
    v1::PutHeadResponse response;
    const auto writer = rpc.stub().PutHead(rpc.context(), &response);
    v1::PutHeadRequest request;
    *request.mutable_header() = header;
    *request.mutable_header()->mutable_rows() = rows;
    // A write fails once the server has answered, which it does at once if it holds the head.
    bool open = writer->Write(request);
    for (const PackedRows* tensor : {&bias, &weight}) {
      const int64_t row_bytes = tensor->bytes() / vocab;
      const int64_t end = rows.end() * row_bytes;
      for (int64_t offset = rows.begin() * row_bytes; open && offset < end;
           offset += kHeadPieceBytes) {
        const int64_t size = std::min(kHeadPieceBytes, end - offset);
        ABSL_ASSIGN_OR_RETURN(const absl::Cord data, tensor->Read(offset, size, lender));
        request.Clear();
        tensor == &bias ? request.set_bias(data) : request.set_weight(data);
        open = writer->Write(request);
        if (open && progress && tensor == &weight) progress(size);
      }
    }
    if (open) writer->WritesDone();
    ABSL_RETURN_IF_ERROR(rpc.ToStatus(writer->Finish()));
    if (response.complete()) complete = true;
    return absl::OkStatus();
  };
  // All ranges are sent again, since a restart loses those that had arrived too.
  return connections.Retry(deadline, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const bool granted, Claim(connections, header.spec().ref(), deadline));
    if (!granted && !header.keep()) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(OverThePool(connections, vocab, weight.bytes(), put_rows));
    return complete ? absl::OkStatus() : absl::AbortedError("the server lost part of the upload");
  });
}

absl::Status ReadAccumulator(Connections& connections, v1::ReadAccumulatorRequest request,
                             const MutableTensorView& target, const Deadline& deadline) {
  request.set_dtype(WireDType(target.dtype));
  request.set_piece_bytes(kDownloadPieceBytes);
  const PackedRows packed(target);
  const int64_t vocab = target.shape[0];
  const int64_t row_bytes = packed.bytes() / vocab;
  return OverThePool(connections, vocab, packed.bytes(), [&](const v1::RowRange& rows) {
    v1::ReadAccumulatorRequest part = request;
    *part.mutable_rows() = rows;
    return connections.Retry(deadline, [&]() -> absl::Status {
      Filling sum(packed, rows.begin() * row_bytes, rows.end() * row_bytes);
      ABSL_RETURN_IF_ERROR(CallReader(connections, &Stub::ReadAccumulator, part, deadline,
                                      [&](const auto& piece) { return sum.Add(piece.data()); }));
      return sum.CheckComplete();
    });
  });
}

absl::Status ReadTeacherHead(Connections& connections, const v1::TeacherInfo& teacher,
                             const TeacherHead& target, const Deadline& deadline) {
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
  return OverThePool(connections, shape[0], weight.bytes(), [&](const v1::RowRange& rows) {
    v1::ReadTeacherHeadRequest request;
    *request.mutable_teacher() = RefOf(teacher.spec());
    *request.mutable_rows() = rows;
    request.set_piece_bytes(kDownloadPieceBytes);
    const auto rows_of = [&](const PackedRows& tensor) {
      const int64_t row_bytes = tensor.bytes() / shape[0];
      return Filling(tensor, rows.begin() * row_bytes, rows.end() * row_bytes);
    };
    return connections.Retry(deadline, [&]() -> absl::Status {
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

}  // namespace lossd::client::internal

#include "lossd/client/heads/transfers.h"

#include <algorithm>
#include <atomic>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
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
  return absl::DeadlineExceededError(
      absl::StrFormat("%s, while another client was uploading the head \"%s\"",
                      deadline.GaveUpOn(connections.Name()), ref.name()));
}

// For a head that the server holds, which it confirms on seeing the header.
absl::Status MarkKept(Connections& connections, const v1::PutHeadHeader& header,
                      const Deadline& deadline) {
  Rpc rpc(connections, deadline);
  v1::PutHeadResponse response;
  const auto writer = rpc.stub().PutHead(rpc.context(), &response);
  v1::PutHeadRequest request;
  *request.mutable_header() = header;
  writer->WriteLast(request, {});
  const absl::Status status = rpc.ToStatus(writer->Finish());
  if (!absl::IsInvalidArgument(status)) return status;  // Else it has waited for the rows.
  return absl::AbortedError("the server lost a head as it was told to keep it");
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
    if (!granted) return header.keep() ? MarkKept(connections, header, deadline) : absl::OkStatus();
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

}  // namespace lossd::client::internal

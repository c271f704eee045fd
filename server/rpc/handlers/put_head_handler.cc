#include <utility>

#include "absl/status/status_macros.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/messages/decode.h"
#include "lossd/server/stores/head_store.h"

namespace lossd::server {
namespace {

class PutHeadStream final : public PutHeadHandler {
 public:
  explicit PutHeadStream(HandlerContext context) : context_(std::move(context)) {}

  absl::Status OnMessage(Request request) override {
    if (request.has_header() == (upload_ != nullptr)) {
      return absl::InvalidArgumentError("the header must be in the first message, and no other");
    }
    if (request.has_header()) ABSL_RETURN_IF_ERROR(Begin(request.header()));
    context_.metrics.CountReceived(request.weight().size() + request.bias().size());
    return upload_->Append(request.weight(), request.bias());
  }

  absl::Status OnInputEnd() override {
    if (!upload_) {
      return absl::InvalidArgumentError("the stream ended before its header");
    }
    ended_ = true;
    return upload_->complete() ? absl::OkStatus() : upload_->Finish();
  }

  absl::StatusOr<Move> Poll() override {
    if (!upload_ || !(ended_ || upload_->complete())) return Move{};
    Response response;
    response.set_complete(upload_->complete());
    return Move{std::move(response), /*done=*/true};
  }

 private:
  absl::Status Begin(const v1::PutHeadHeader& header) {
    ABSL_RETURN_IF_ERROR(context_.state.CheckNotDraining());
    ABSL_ASSIGN_OR_RETURN(const HeadKey key, DecodeHeadRef("head", header.spec().ref()));
    ABSL_ASSIGN_OR_RETURN(const kernels::HeadSpec spec, DecodeHeadSpec(header.spec()));
    HeadStore::UploadOptions options = {.keep = header.keep()};
    ABSL_ASSIGN_OR_RETURN(options.norm, DecodeNormParameters(header, spec));
    if (header.has_base() != (spec.frozen_columns > 0)) {
      return absl::InvalidArgumentError("base and frozen_columns must be given together");
    }
    if (header.has_base()) {
      ABSL_ASSIGN_OR_RETURN(const HeadKey base, DecodeHeadRef("base", header.base()));
      options.base = context_.tenant.heads.Find(base).value_or(nullptr);
    }
    const auto begin = [&] {
      return context_.tenant.heads.BeginUpload(key, spec, header.rows().begin(),
                                               header.has_rows() ? header.rows().end() : spec.vocab,
                                               options);
    };
    ABSL_ASSIGN_OR_RETURN(upload_,
                          context_.state.WithRoom(context_.tenant, HeadStore::BytesOf(spec),
                                                  /*on_device=*/true, begin));
    return absl::OkStatus();
  }

  HandlerContext context_;
  std::unique_ptr<HeadStore::Upload> upload_;
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<PutHeadHandler> NewPutHeadHandler(HandlerContext context) {
  return std::make_unique<PutHeadStream>(std::move(context));
}

}  // namespace lossd::server

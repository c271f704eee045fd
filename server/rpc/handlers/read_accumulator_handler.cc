#include <chrono>
#include <future>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/server/base/download.h"
#include "lossd/server/base/names.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/messages/decode.h"

namespace lossd::server {
namespace {

class ReadAccumulatorStream final : public ReadAccumulatorHandler {
 public:
  explicit ReadAccumulatorStream(HandlerContext context) : context_(std::move(context)) {}

  absl::Status OnMessage(Request request) override {
    ABSL_RETURN_IF_ERROR(CheckName("the accumulator's name", request.name()));
    ABSL_ASSIGN_OR_RETURN(const kernels::DType dtype, DecodeFloatType("the read", request.dtype()));
    ABSL_ASSIGN_OR_RETURN(piece_bytes_, DecodePieceBytes(request));
    const auto select = [&](const kernels::HeadGradient& sum) -> absl::Status {
      if (!(request.bias() ? sum.spec().bias : sum.spec().weight)) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "the accumulator holds no %s", request.bias() ? "grad_bias" : "grad_weight"));
      }
      const kernels::Matrix all = request.bias() ? sum.bias() : sum.weight();
      ABSL_ASSIGN_OR_RETURN(const kernels::Range rows, DecodeRows(request, all.rows));
      download_ = {all.Rows(rows.begin, rows.size()), dtype};
      download_.SetAllReady();
      return absl::OkStatus();
    };
    ABSL_ASSIGN_OR_RETURN(reading_, context_.tenant.accumulators.BeginRead(
                                        request.name(), request.expected_contributions(),
                                        request.keep_open(), select));

    auto promise = std::make_shared<std::promise<absl::Status>>();
    settled_ = promise->get_future();
    context_.state.scheduler.Settle(reading_->sum(),
                                    [promise, wake = context_.wake](absl::Status status) {
                                      promise->set_value(std::move(status));
                                      wake();
                                    });
    return absl::OkStatus();
  }

  absl::StatusOr<Move> Poll() override {
    if (settled_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return Move{};
    if (!settled_.get().ok()) {
      return absl::FailedPreconditionError(
          absl::StrFormat("the accumulator lost a contribution: %s", settled_.get().message()));
    }
    if (download_.all_taken()) return Move{.done = true};
    ABSL_ASSIGN_OR_RETURN(const absl::Cord data,
                          reading_->Copy(download_.Take(piece_bytes_), *context_.state.backend));
    context_.metrics.CountSent(data.size());
    Response response;
    response.set_data(data);
    return Move{std::move(response)};
  }

  std::optional<absl::Time> client_deadline() const override { return absl::InfiniteFuture(); }

 private:
  HandlerContext context_;
  std::optional<AccumulatorStore::Reading> reading_;
  Download download_;
  int64_t piece_bytes_ = 0;
  std::shared_future<absl::Status> settled_;
};

}  // namespace

std::unique_ptr<ReadAccumulatorHandler> NewReadAccumulatorHandler(HandlerContext context) {
  return std::make_unique<ReadAccumulatorStream>(std::move(context));
}

}  // namespace lossd::server

// The stream that lasts as long as a client's use of its heads, accumulators and teachers.

#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "lossd/server/base/names.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/messages/decode.h"
#include "lossd/server/stores/holds.h"

namespace lossd::server {
namespace {

constexpr int64_t kHostBytesPerKey = 1024;
constexpr int kKeysWithTheStream = 16;  // These take less than gRPC's own record of it.

class HoldStream final : public HoldHandler {
 public:
  explicit HoldStream(HandlerContext context) : context_(std::move(context)) {}

  ~HoldStream() override {
    for (const Holds::Key& key : keys_) context_.state.Release(key);
  }

  absl::Status OnMessage(Request request) override {
    const std::string& tenant = context_.tenant.name;
    const int count = request.heads_size() + request.accumulators_size() + request.teachers_size();
    if (count > kKeysWithTheStream) {
      ABSL_ASSIGN_OR_RETURN(on_host_, context_.state.host.ReserveOrBusy(count * kHostBytesPerKey,
                                                                        "the hold", tenant));
    }
    std::vector<Holds::Key> keys;
    for (const v1::HeadRef& ref : request.heads()) {
      ABSL_ASSIGN_OR_RETURN(const HeadKey head, DecodeHeadRef("head", ref));
      keys.push_back({Holds::Kind::kHead, tenant, head.name, head.version});
    }
    for (const std::string& series : request.accumulators()) {
      ABSL_RETURN_IF_ERROR(CheckName("the name of the accumulator", series));
      keys.push_back({Holds::Kind::kAccumulators, tenant, series});
    }
    for (const v1::TeacherRef& ref : request.teachers()) {
      ABSL_RETURN_IF_ERROR(CheckName("the name of the teacher", ref.name()));
      ABSL_RETURN_IF_ERROR(CheckFingerprint("the version of the teacher", ref.version()));
      keys.push_back({Holds::Kind::kTeacher,
                      context_.state.access.OwnerOfTeacher(tenant, ref.name()), ref.name(),
                      ref.version()});
    }
    keys_ = std::move(keys);
    for (const Holds::Key& key : keys_) context_.state.holds.Add(key);
    return absl::OkStatus();
  }

  absl::StatusOr<Move> Poll() override {
    return std::exchange(answered_, true) ? Move{} : Move{Response(), /*done=*/keys_.empty()};
  }

  // It must not keep a draining server up, which makes no room for anything.
  absl::Status status() const override { return context_.state.CheckNotDraining(); }

  std::optional<absl::Time> client_deadline() const override { return absl::InfiniteFuture(); }

 private:
  HandlerContext context_;
  Reservation on_host_;
  std::vector<Holds::Key> keys_;
  bool answered_ = false;
};

}  // namespace

std::unique_ptr<HoldHandler> NewHoldHandler(HandlerContext context) {
  return std::make_unique<HoldStream>(std::move(context));
}

}  // namespace lossd::server

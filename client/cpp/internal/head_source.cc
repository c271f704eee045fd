#include "lossd/client/internal/head_source.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lossd/client/internal/fingerprint.h"
#include "lossd/client/internal/rpc.h"
#include "lossd/client/internal/views.h"

namespace lossd::client::internal {

absl::StatusOr<std::shared_ptr<HeadSource>> HeadSource::Put(
    std::shared_ptr<Connections> connections, std::string_view name, const TensorView& weight,
    const HeadOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckFloats("weight", weight));
  if (weight.shape.size() != 2 || std::ranges::min(weight.shape) == 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("weight has shape [%s], but must be [vocab, hidden] and not empty",
                        absl::StrJoin(weight.shape, ", ")));
  }
  std::shared_ptr<HeadSource> head(new HeadSource);
  head->weight_ = PackedRows(weight);
  if (options.bias) {
    const std::vector<int64_t> shape = {weight.shape[0]};
    ABSL_RETURN_IF_ERROR(CheckFloats("bias", *options.bias, shape));
    ABSL_ASSIGN_OR_RETURN(head->bias_values_, CopyFloats("bias", *options.bias));
    head->bias_ = PackedRows({head->bias_values_.data(), DType::kFloat32, shape});
  }

  ABSL_ASSIGN_OR_RETURN(const absl::Time deadline, connections->Begin());
  v1::HeadSpec& spec = head->spec_;
  *spec.mutable_weight() = WireSpec(weight.dtype, weight.shape);
  spec.set_has_bias(options.bias.has_value());
  spec.set_logit_scale(options.logit_scale);
  if (options.softcap) spec.set_softcap(*options.softcap);
  spec.mutable_ref()->set_name(name);
  spec.mutable_ref()->set_version(Fingerprint(spec, head->weight_, head->bias_));
  ABSL_RETURN_IF_ERROR(PutHead(*connections, spec, head->weight_, head->bias_, deadline));
  head->connections_ = std::move(connections);
  return head;
}

absl::StatusOr<bool> HeadSource::Restore(Connections& connections, absl::Time deadline) {
  absl::MutexLock lock(mu_);
  const v1::HeadRef& ref = spec_.ref();
  v1::ListHeadsRequest request;
  request.set_name(ref.name());
  ABSL_ASSIGN_OR_RETURN(const v1::ListHeadsResponse held,
                        ListHeads(connections, request, deadline));
  for (const v1::HeadSpec& head : held.heads()) {
    if (head.ref().version() == ref.version()) return false;
  }
  if (released_) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the head \"%s\" has been released; call PutHead to use it again", ref.name()));
  }
  if (Fingerprint(spec_, weight_, bias_) != ref.version()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the server has lost the head \"%s\", and its weight has changed since PutHead, so it "
        "cannot be uploaded again; call PutHead after every change",
        ref.name()));
  }
  ABSL_RETURN_IF_ERROR(PutHead(connections, spec_, weight_, bias_, deadline));
  return true;
}

absl::Status HeadSource::Release() {
  ABSL_ASSIGN_OR_RETURN(const absl::Time deadline, connections_->Begin());
  absl::MutexLock lock(mu_);
  released_ = true;
  v1::DropHeadRequest request;
  request.set_name(spec_.ref().name());
  request.set_version(spec_.ref().version());
  return DropHead(*connections_, request, deadline).status();
}

}  // namespace lossd::client::internal

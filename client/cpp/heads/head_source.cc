#include "lossd/client/heads/head_source.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lossd/client/heads/fingerprint.h"
#include "lossd/client/heads/transfers.h"
#include "lossd/client/tensors/views.h"
#include "lossd/client/transport/holds.h"
#include "lossd/client/transport/retry.h"
#include "lossd/client/transport/rpc.h"

namespace lossd::client::internal {
namespace {

constexpr absl::Duration kBasePause = absl::Milliseconds(10);

absl::StatusOr<std::string> Float32Bytes(std::string_view name, const TensorView& view,
                                         int64_t size) {
  ABSL_RETURN_IF_ERROR(CheckFloats(name, view, {&size, 1}));
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> values, CopyFloats(name, view));
  return std::string(reinterpret_cast<const char*>(values.data()), size * sizeof(float));
}

absl::Status AddNorm(const Norm& norm, int64_t hidden, v1::PutHeadHeader& header) {
  v1::NormSpec& spec = *header.mutable_spec()->mutable_norm();
  spec.set_kind(norm.kind);
  if (norm.eps) spec.set_eps(*norm.eps);
  if (norm.alpha) spec.set_alpha(*norm.alpha);
  ABSL_ASSIGN_OR_RETURN(*header.mutable_norm_weight(),
                        Float32Bytes("the norm's weight", norm.weight, hidden));
  if (norm.bias) {
    ABSL_ASSIGN_OR_RETURN(*header.mutable_norm_bias(),
                          Float32Bytes("the norm's bias", *norm.bias, hidden));
  }
  return absl::OkStatus();
}

void Hold(Connections& connections, const v1::HeadRef& ref, const Deadline& deadline) {
  connections.holds().AddHead(ref);
  connections.holds().Renew(deadline);
}

}  // namespace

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
    const int64_t vocab = weight.shape[0];
    ABSL_ASSIGN_OR_RETURN(head->bias_bytes_, Float32Bytes("bias", *options.bias, vocab));
    head->bias_ = PackedRows({head->bias_bytes_.data(), DType::kFloat32, {vocab}});
  }
  v1::PutHeadHeader& header = head->header_;
  header.set_keep(options.keep);
  if (options.base) {
    head->base_ = options.base->source_;
    *header.mutable_base() = head->base_->spec().ref();
    header.mutable_spec()->set_frozen_columns(head->base_->spec().weight().shape(1));
  }
  const std::array<int64_t, 2> shape = {weight.shape[0],
                                        header.spec().frozen_columns() + weight.shape[1]};
  if (options.norm) ABSL_RETURN_IF_ERROR(AddNorm(*options.norm, shape[1], header));

  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections->Begin());
  v1::HeadSpec& spec = *header.mutable_spec();
  *spec.mutable_weight() = WireSpec(weight.dtype, shape);
  spec.set_has_bias(options.bias.has_value());
  spec.set_logit_scale(options.logit_scale);
  if (options.softcap) spec.set_softcap(*options.softcap);
  spec.mutable_ref()->set_name(name);
  ABSL_ASSIGN_OR_RETURN(const kernels::Digest digest,
                        options.digest ? *options.digest : DigestOf(head->weight_));
  spec.mutable_ref()->set_version(Fingerprint(header, digest, head->bias_bytes_));
  ABSL_RETURN_IF_ERROR(head->Upload(*connections, deadline, options.progress));
  Hold(*connections, spec.ref(), deadline);
  head->connections_ = std::move(connections);
  return head;
}

absl::StatusOr<std::shared_ptr<HeadSource>> HeadSource::Get(
    std::shared_ptr<Connections> connections, std::string_view name,
    std::optional<std::string_view> version) {
  v1::ListHeadsRequest request;
  request.set_name(name);
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections->Begin());
  ABSL_ASSIGN_OR_RETURN(const auto held,
                        CallUnary(*connections, &Stub::ListHeads, request, deadline));
  if (held.heads().empty()) {
    return absl::NotFoundError(
        absl::StrFormat("the server holds no head \"%s\"; put it, as `lossd put-head` does", name));
  }
  for (const v1::HeadSpec& spec : held.heads()) {
    if (version ? spec.ref().version() != *version : held.heads_size() > 1) continue;
    std::shared_ptr<HeadSource> head(new HeadSource);
    *head->header_.mutable_spec() = spec;
    Hold(*connections, spec.ref(), deadline);
    head->connections_ = std::move(connections);
    return head;
  }
  const auto hex = [](std::string* out, const v1::HeadSpec& spec) {
    *out += absl::BytesToHexString(spec.ref().version());
  };
  return absl::FailedPreconditionError(
      absl::StrFormat("the server holds the head \"%s\" as %s; name one of these versions", name,
                      absl::StrJoin(held.heads(), ", ", hex)));
}

absl::Status HeadSource::Restore(Connections& connections, const Deadline& deadline) {
  absl::MutexLock lock(mu_);
  const v1::HeadRef& ref = spec().ref();
  v1::ListHeadsRequest request;
  request.set_name(ref.name());
  ABSL_ASSIGN_OR_RETURN(const v1::ListHeadsResponse held,
                        CallUnary(connections, &Stub::ListHeads, request, deadline));
  for (const v1::HeadSpec& head : held.heads()) {
    if (head.ref().version() == ref.version()) return absl::OkStatus();
  }
  if (released_) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the head \"%s\" has been released; put it to use it again", ref.name()));
  }
  if (weight_.bytes() == 0) {
    return absl::NotFoundError(absl::StrFormat(
        "the server has lost the head \"%s\", which only its owner can upload again", ref.name()));
  }
  ABSL_ASSIGN_OR_RETURN(const kernels::Digest digest, DigestOf(weight_));
  if (Fingerprint(header_, digest, bias_bytes_) != ref.version()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the server has lost the head \"%s\", and its weight has changed since it was put, so it "
        "cannot be uploaded again; put it again after every change",
        ref.name()));
  }
  ABSL_RETURN_IF_ERROR(Upload(connections, deadline));
  Hold(connections, ref, deadline);
  return absl::OkStatus();
}

absl::Status HeadSource::Upload(Connections& connections, const Deadline& deadline,
                                const std::function<void(int64_t)>& progress) const {
  while (true) {
    absl::Status status = PutHead(connections, header_, weight_, bias_, deadline, progress);
    if (base_ == nullptr || !IsMissing(status) || !deadline.Pause(kBasePause)) return status;
    ABSL_RETURN_IF_ERROR(base_->Restore(connections, deadline));
  }
}

bool HeadSource::Keep(int64_t most_bytes) {
  if (base_ != nullptr && !base_->Keep(most_bytes)) return false;
  absl::MutexLock lock(mu_);
  if (released_ || weight_.bytes() == 0 || weight_.has_storage()) return true;
  if (weight_.bytes() > most_bytes) return false;
  absl::StatusOr<PackedRows> copy = weight_.Snapshot();
  if (!copy.ok()) return false;
  weight_ = *std::move(copy);
  return true;
}

absl::Status HeadSource::Release() {
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections_->Begin());
  absl::MutexLock lock(mu_);
  released_ = true;
  connections_->holds().RemoveHead(spec().ref().name(), spec().ref().version());
  v1::DropHeadRequest request;
  request.set_name(spec().ref().name());
  request.set_version(spec().ref().version());
  return CallUnary(*connections_, &Stub::DropHead, request, deadline).status();
}

}  // namespace lossd::client::internal

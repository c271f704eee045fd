#ifndef LOSSD_CLIENT_HEAD_H_
#define LOSSD_CLIENT_HEAD_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/client/tensor.h"
#include "lossd/kernels/api/digest.h"
#include "lossd/v1/head.pb.h"

namespace lossd::client {

namespace internal {
class HeadSource;
class Operation;
}  // namespace internal

// One version of a head, from Client::PutHead or GetHead. Cheap to copy, and thread-safe.
//
// It remembers where the weight lies, to upload it again should the server lose it. So that memory
// must stay readable while calls name the head. If its contents have changed by the time they are
// needed, the call fails with FAILED_PRECONDITION. Destroying a Head frees nothing on the server.
class Head {
 public:
  // Its name, version, shape and options.
  const v1::HeadSpec& spec() const;

  // Frees this version on the server, where calls that are using it finish first. From then on the
  // weight's memory is not read.
  absl::Status Release() const;

 private:
  friend class Client;
  friend class internal::HeadSource;
  friend class internal::Operation;

  explicit Head(std::shared_ptr<internal::HeadSource> source) : source_(std::move(source)) {}

  std::shared_ptr<internal::HeadSource> source_;
};

// A model's final norm, for hidden states taken before it. head.proto has the formulas.
struct Norm {
  v1::NormKind kind = v1::NORM_KIND_UNSPECIFIED;
  TensorView weight;               // [hidden], in any floating-point type. It is copied.
  std::optional<TensorView> bias;  // Likewise.
  std::optional<double> eps;       // Required, but for DYT.
  std::optional<double> alpha;     // Required by DYT.
};

// A head turns a hidden row x into logits: softcap(logit_scale * (norm(x) weight^T + bias)).
struct HeadOptions {
  std::optional<TensorView> bias;  // [vocab], in any floating-point type. It is copied.
  double logit_scale = 1;
  std::optional<double> softcap;
  std::optional<Norm> norm;  // No gradient passes a head that has one.
  bool keep = false;         // Until it is dropped, though it be unused or its clients gone.
  // The weight's DigestOf, if it is known. The weight is then read only if it must be sent.
  std::optional<kernels::Digest> digest;
  // Is told the size of each piece of the weight that PutHead sends, by several threads.
  std::function<void(int64_t bytes)> progress;
  // For a low-rank adapter. The head's weight is the base's, which is not sent again, and then the
  // columns that are given. Hidden states have all the columns, and grad_weight only the given
  // ones.
  std::optional<Head> base;
};

// Of a tensor's bytes, whatever its row stride. A head's version is made from its weight's.
absl::StatusOr<kernels::Digest> DigestOf(const TensorView& tensor);

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_HEAD_H_

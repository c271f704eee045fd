#ifndef LOSSD_SERVER_CALLS_CALL_SPEC_H_
#define LOSSD_SERVER_CALLS_CALL_SPEC_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/request.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/teachers/teacher.h"
#include "lossd/server/teachers/teacher_rows.h"

namespace lossd::server {

// A call's header, as plain data.
struct CallSpec {
  struct SmallInput {
    bool integers = false;
    int64_t count = 0;

    int64_t bytes() const { return count * (integers ? 8 : 4); }
  };

  struct Contribution {
    std::string accumulator;
    std::string id;
  };

  kernels::Request request;  // Its matrices have no data yet, and its batch no inputs.
  std::map<std::string, SmallInput> small_inputs;
  // The gradients wanted, with their dtypes on the wire.
  std::optional<kernels::DType> grad_input;
  std::optional<kernels::DType> grad_weight;
  std::optional<kernels::DType> grad_bias;
  std::optional<Contribution> contribution;
  bool await_backward = false;
  int lanes = 0;
  int64_t piece_bytes = kPieceBytes;

  // For teachers by name.
  std::vector<TeacherQuery> queries;
  std::shared_ptr<const TeacherRows> teacher_rows;
  // Whether those rows, all of one teacher, are the call's own hidden states, under its head.
  bool scores_teacher = false;

  // Puts `teacher_rows` into the request, as they lie in `buffer`; null until there is one.
  void PlaceTeacherRows(std::byte* buffer);

  // All that can be checked before the inputs arrive. Sizes are safe to multiply after this.
  absl::Status Check() const;

  bool wants_head_gradient() const { return grad_weight || grad_bias; }
  kernels::HeadGradientSpec head_gradient() const;
  kernels::Matrix grad_input_shape() const;

  // A bound on the memory that the call takes, on the device and on the host together.
  int64_t Bytes() const;

  // A bound on the host's part of that.
  int64_t HostBytes() const;

 private:
  int64_t WorkRows() const;
  int64_t TopTokens() const;
  int64_t ClassTokens() const;  // Of both vocabularies, if there are classes.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_CALL_SPEC_H_

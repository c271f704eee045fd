#ifndef LOSSD_KERNELS_REQUEST_H_
#define LOSSD_KERNELS_REQUEST_H_

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/kernels/head.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/objective.h"
#include "lossd/kernels/split_rows.h"

namespace lossd::kernels {

// Consecutive rows that have the same teacher.
struct TeacherSpan {
  std::shared_ptr<const Head> head;
  Matrix hidden;  // [its rows, hidden], in the head's dtype.
};

// One loss to compute. Matrices are on the device, and may have any alignment and row stride.
struct Request {
  Objective objective;
  Batch batch;
  std::shared_ptr<const Head> head;
  std::shared_ptr<const Head> teacher_head;  // Or null.
  Matrix hidden;                             // [rows, hidden], in the head's dtype.
  Matrix teacher_hidden;
  bool cut_vocab = false;       // Cuts vocabularies that differ to their shared prefix.
  Matrix grad_input;            // [rows, hidden] in any dtype; not computed if its data is null.
  double upstream_scale = 1;    // Multiplies the gradients.
  std::shared_ptr<void> owner;  // Kept until the job has no more use for the matrices.
  // In place of teacher_head and teacher_hidden, where rows differ in their teacher: all the rows,
  // in order.
  std::vector<TeacherSpan> teachers;
  Precision precision = Precision::kExact;
};

// The request's teachers, whichever way they were given.
std::vector<TeacherSpan> TeachersOf(const Request& request);

// Checks the shapes and dtypes of a request's heads and hidden states, and returns the size of the
// vocabulary. Does not look at the batch or at any data pointer. With `has_classes` the teachers
// have a vocabulary of their own.
absl::StatusOr<int64_t> CheckShapes(const Request& request, bool has_classes);

// INVALID_ARGUMENT if that device, that head or a wanted grad_bias rules the precision out.
absl::Status CheckPrecision(const Request& request, const DeviceTraits& device, bool grad_bias);

// Of "exact" or "fast".
absl::StatusOr<Precision> ParsePrecision(std::string_view name);

// INVALID_ARGUMENT if that head cannot give what is wanted: `any` gradient, and grad_bias.
absl::Status CheckGradients(const HeadSpec& head, bool any, bool grad_bias);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_REQUEST_H_

#ifndef LOSSD_KERNELS_ENGINE_JOB_H_
#define LOSSD_KERNELS_ENGINE_JOB_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/engine/shapes.h"
#include "lossd/kernels/losses/plan.h"
#include "lossd/kernels/operations.h"
#include "lossd/kernels/queue.h"
#include "lossd/kernels/request.h"

namespace lossd::kernels {

// A request that has been checked and planned. Making one touches no device, and the same request
// gives the same job, so a backward pass may make its own.
class Job {
 public:
  // Its arrays on the device, by work row unless noted. Null where the plan has none.
  struct Arrays {
    int32_t* source = nullptr;
    int32_t* starts = nullptr;  // [input rows + 1]: each input row's first work row.
    int32_t* labels = nullptr;
    float* row_weights = nullptr;
    float* entropy_weights = nullptr;
    float* class_weights = nullptr;  // [vocab]
    int32_t* top_ids = nullptr;      // See TopTokens.
    float* top_logits = nullptr;
    float* top_log_tail = nullptr;
    int32_t* top_best = nullptr;
    int32_t* teacher_lists = nullptr;  // See Classes.
    int32_t* student_lists = nullptr;
    int32_t* class_sources = nullptr;
    uint16_t* class_places = nullptr;
    SpanRow* spans = nullptr;
    float* weights = nullptr;
    RowStats* stats = nullptr;
    RowStats* reference_stats = nullptr;
    float* mean_row = nullptr;  // [hidden]: the head's, with grad_input.
  };

  // A teacher's span, and where it lies.
  struct Teacher : TeacherSpan {
    int64_t first_input_row = 0;
    Range work_rows;
    int64_t vocab = 0;  // The student's columns that it teaches.
  };

  // A bound on array_bytes(), for that many work rows, top tokens and classes aside.
  static int64_t MostArrayBytes(int64_t work_rows, const HeadSpec& head);

  // Looks at the matrices' addresses, but the data need not be there yet.
  static absl::StatusOr<std::unique_ptr<Job>> Create(Request request, const Wanted& wanted,
                                                     const DeviceTraits& device);

  Job(const Job&) = delete;  // The plan points into the request.

  const Request& request() const { return request_; }
  const Plan& plan() const { return plan_; }
  const Shapes& shapes() const { return shapes_; }
  const Arrays& arrays() const { return arrays_; }

  int64_t array_bytes() const;

  // Puts the arrays in that memory, which has array_bytes().
  void Place(std::span<std::byte> memory);

  // What must be copied to the start of that memory before the first step.
  std::vector<std::byte> InitialArrays() const;

  RowWeights Weights(Upstream upstream = {}) const {
    return {arrays_.weights, arrays_.stats, arrays_.source,
            static_cast<float>(request_.upstream_scale), upstream};
  }

  // Null if there are no teacher heads.
  const Teacher* TeacherOf(int64_t work_row) const;

  // The input rows that come before that work row's, or all of them if there is no such row.
  int64_t InputRowsBefore(int64_t work_row) const {
    return work_row < shapes_.rows ? plan_.rows.source[work_row] : shapes_.input_rows;
  }

  // The last place, at or before that work row, that is not among rows that share a term.
  int64_t CutBefore(int64_t work_row) const;

  // At most that many work rows. It cuts as CutBefore does, and never between an input row's two
  // labels, so a loss on sequences must allow two.
  Range ChunkFrom(int64_t begin, int64_t most_rows) const;

  // Whether those rows of `hidden` must be copied before they are projected.
  bool MustGather(const Matrix& hidden, const Head& head, Range work_rows) const;

  // The FLOPs of its GEMMs, if none is repeated.
  double flops() const;

 private:
  explicit Job(Request request) : request_(std::move(request)) {}

  absl::Status PlaceTeachers(const std::vector<TeacherSpan>& spans);
  void MeasureRows(const DeviceTraits& device);
  int64_t MeasureRough() const;

  // Calls fill(array, values) for those with contents, and then reserve(array, count).
  void ForEachArray(Arrays& arrays, auto fill, auto reserve) const;
  Arrays LayOut(Scratch& memory) const;

  Request request_;
  Plan plan_;
  std::vector<int32_t> starts_;
  std::vector<Teacher> teachers_;
  Shapes shapes_;
  Arrays arrays_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ENGINE_JOB_H_

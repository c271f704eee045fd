#include "lossd/kernels/engine/steps.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "lossd/kernels/engine/made_up_teachers.h"

namespace lossd::kernels {
namespace {

template <typename T>
T* Advance(T* array, int64_t count) {
  return array == nullptr ? nullptr : array + count;
}

// For the student's side of a slice, without its logits.
ScoreArgs ScoreArgsOf(const Job& job, Range slice, const Steps::ScoreOutputs& out) {
  const Job::Arrays& arrays = job.arrays();
  const Shapes& shapes = job.shapes();
  const bool weighs_entropy = arrays.entropy_weights != nullptr;
  return {.rows = slice.size(),
          .vocab = static_cast<int>(shapes.vocab),
          .stride = static_cast<int>(shapes.stride()),
          .student_map = job.request().head->logit_map(),
          .labels = Advance(arrays.labels, slice.begin),
          .class_weights = arrays.class_weights,
          .value_weights = weighs_entropy ? arrays.row_weights + slice.begin : nullptr,
          .entropy_weights = Advance(arrays.entropy_weights, slice.begin),
          .grad = out.grad,
          .grad_dtype = shapes.head.dtype,
          .stats = out.stats + slice.begin,
          .precision = shapes.precision,
          .tapes = Advance(out.tapes, slice.begin)};
}

Matrix GradientOf(const Shapes& shapes, std::byte* grad, int64_t rows) {
  return {grad, shapes.head.dtype, rows, shapes.vocab, shapes.stride()};
}

int64_t RowsOf(std::span<const Steps::Part> parts) {
  int64_t rows = 0;
  for (const Steps::Part& part : parts) rows += part.rows.size();
  return rows;
}

}  // namespace

absl::Status Steps::ForEachSlice(const Job& job, Range rows, int64_t most,
                                 absl::FunctionRef<absl::Status(Range, const Job::Teacher*)> step) {
  for (int64_t begin = rows.begin; begin < rows.end;) {
    const Job::Teacher* teacher = job.TeacherOf(begin);
    const int64_t end = std::min({job.CutBefore(begin + most), rows.end,
                                  teacher != nullptr ? teacher->work_rows.end : rows.end});
    ABSL_RETURN_IF_ERROR(step({std::exchange(begin, end), end}, teacher));
  }
  return absl::OkStatus();
}

absl::StatusOr<Projection> Steps::ProjectionOf(const Job& job, const Matrix& hidden,
                                               int64_t first_row, const Head& head, Range rows,
                                               Range columns, Scratch& scratch) {
  Projection projection = {.weight = head.weight().Rows(columns.begin, columns.size())};
  if (!job.MustGather(hidden, head, rows)) {
    projection.rows = hidden.Rows(job.plan().rows.source[rows.begin] - first_row, rows.size());
    return projection;
  }
  projection.rows = scratch.Take(hidden.dtype, rows.size(), hidden.cols);
  ABSL_RETURN_IF_ERROR(queue_.Gather({.in = hidden,
                                      .source = job.arrays().source + rows.begin,
                                      .out = projection.rows,
                                      .first = first_row}));
  if (const std::optional<FinalNorm>& norm = head.spec().norm) {
    ABSL_RETURN_IF_ERROR(
        queue_.Normalize({*norm, head.norm(), head.norm() + hidden.cols, projection.rows}));
  }
  return projection;
}

absl::Status Steps::Begin(const Job& job) {
  if (!job.shapes().wanted.grad_input) return absl::OkStatus();
  return queue_.MeanRow(
      {job.request().head->weight().Rows(0, job.shapes().vocab), job.arrays().mean_row});
}

absl::Status Steps::Project(const Job& job, Range rows, int64_t slice_rows,
                            const ScoreOutputs& out) {
  return ForEachSlice(job, rows, slice_rows, [&](Range slice, const Job::Teacher* teacher) {
    ScoreOutputs part = out;
    part.grad = Advance(out.grad, (slice.begin - rows.begin) * job.shapes().gradient_row_bytes());
    return ProjectSlice(job, slice, teacher, part);
  });
}

absl::Status Steps::ProjectSlice(const Job& job, Range slice, const Job::Teacher* teacher,
                                 const ScoreOutputs& out) {
  const Shapes& shapes = job.shapes();
  const Plan& plan = job.plan();
  const Range columns = {0, teacher != nullptr ? teacher->vocab : shapes.vocab};
  if (plan.reference && out.reference_stats == nullptr) teacher = nullptr;
  Scratch scratch(workspace_.scratch);
  Scratch apart(workspace_.logits);
  Scratch& for_logits = workspace_.logits.empty() ? scratch : apart;
  ProjectArgs args = {.score = ScoreArgsOf(job, slice, out),
                      .scratch = workspace_.gemm,
                      .tiles = scratch.TakeBytes(slice.size() * shapes.tile_row_bytes).data(),
                      .rough = {out.rough, /*filled=*/slice.begin > 0}};
  ScoreArgs& score = args.score;
  score.vocab = static_cast<int>(columns.size());
  const auto logits = [&](int64_t count) { return for_logits.TakeArray<float>(count); };
  if (shapes.logit_sides > 0) score.student = logits(shapes.StudentLogits(slice.size()));
  if (shapes.logit_sides > 1) score.teacher = logits(slice.size() * shapes.stride());

  if (teacher != nullptr) {
    const Range its_own = plan.classes ? Range{0, shapes.teacher_vocab} : columns;
    ABSL_ASSIGN_OR_RETURN(args.teacher, ProjectionOf(job, teacher->hidden, teacher->first_input_row,
                                                     *teacher->head, slice, its_own, scratch));
    score.teacher_map = teacher->head->logit_map();
  }
  if (teacher != nullptr && plan.reference) {
    ProjectArgs alone = args;
    alone.student = args.teacher;
    alone.score = {.rows = score.rows,
                   .vocab = score.vocab,
                   .stride = score.stride,
                   .student = score.student,
                   .student_map = score.teacher_map,
                   .labels = score.labels,
                   .stats = out.reference_stats + slice.begin};
    ABSL_RETURN_IF_ERROR(queue_.ProjectAndScore(*plan.reference, alone));
  }
  ABSL_ASSIGN_OR_RETURN(args.student, ProjectionOf(job, job.request().hidden, 0,
                                                   *job.request().head, slice, columns, scratch));
  if (plan.top_tokens) return ScoreAgainstTopTokens(queue_, job, slice.begin, args);
  if (!plan.classes) return queue_.ProjectAndScore(plan.function, args);
  return ScoreAcrossTokenizers(queue_, job, slice.begin, args, scratch);
}

absl::StatusOr<Matrix> Steps::Replay(const Job& job, Range rows, Range columns,
                                     const ScoreOutputs& out) {
  const int64_t stride = PaddedVocab(columns.size());
  const Matrix grad = {out.grad, job.shapes().head.dtype, rows.size(), columns.size(), stride};
  const auto replay = [&](Range slice, const Job::Teacher* teacher) -> absl::Status {
    Scratch scratch(workspace_.scratch);
    const auto project = [&](const Matrix& hidden, int64_t first_row, const Head& head,
                             float*& logits) -> absl::Status {
      logits = scratch.TakeArray<float>(slice.size() * stride);
      ABSL_ASSIGN_OR_RETURN(const Projection projection,
                            ProjectionOf(job, hidden, first_row, head, slice, columns, scratch));
      return queue_.Gemm(ToGemm(projection, logits, stride, workspace_.gemm));
    };
    ScoreArgs score = ScoreArgsOf(job, slice, out);
    score.stride = static_cast<int>(stride);
    score.grad = grad.Rows(slice.begin - rows.begin, slice.size()).data;
    if (job.shapes().logit_sides == 0) {
      ABSL_ASSIGN_OR_RETURN(
          const Projection projection,
          ProjectionOf(job, job.request().hidden, 0, *job.request().head, slice, columns, scratch));
      return queue_.ProjectAndReplay(job.plan().function, projection, {score, columns});
    }
    if (job.shapes().needs_teacher) {
      score.teacher_map = teacher->head->logit_map();
      ABSL_RETURN_IF_ERROR(
          project(teacher->hidden, teacher->first_input_row, *teacher->head, score.teacher));
    }
    ABSL_RETURN_IF_ERROR(project(job.request().hidden, 0, *job.request().head, score.student));
    return queue_.Replay(job.plan().function, {score, columns});
  };
  ABSL_RETURN_IF_ERROR(ForEachSlice(job, rows, rows.size(), replay));
  return grad;
}

absl::Status Steps::Multiply(const Job& job, Range rows, std::byte* grad, Fp8Head& head,
                             float* product) {
  if (rows.size() == 0) return absl::OkStatus();
  const Shapes& shapes = job.shapes();
  GemmArgs gemm = {.a = GradientOf(shapes, grad, rows.size()),
                   .b = job.request().head->weight().Rows(0, shapes.vocab),
                   .out = {product, DType::kFloat32, rows.size(), shapes.head.hidden},
                   .scratch = workspace_.gemm};
  if (shapes.is_fast()) {
    gemm.split = {.b = head.memory,
                  .b_is_rounded = std::exchange(head.filled, true),
                  .b_center = job.arrays().mean_row};
  }
  return queue_.Gemm(gemm);
}

absl::Status Steps::Weigh(const Job& job, Range rows, const float* product,
                          const RowWeights& weights, const Matrix& grad_input) {
  const int64_t first = rows.begin == 0 ? 0 : job.InputRowsBefore(rows.begin);
  const int64_t end = job.InputRowsBefore(rows.end);
  if (first == end) return absl::OkStatus();
  return queue_.Combine({.in = product,
                         .mean_row = job.arrays().mean_row,
                         .first = rows.begin,
                         .starts = job.arrays().starts + first,
                         .weights = weights,
                         .out = grad_input.Rows(first, end - first)});
}

absl::Status Steps::AddInput(const Job& job, Range rows, std::byte* grad, Fp8Head& head,
                             const RowWeights& weights, const Matrix& grad_input) {
  auto* const product = Scratch(workspace_.scratch).TakeArray<float>(rows.size() * grad_input.cols);
  ABSL_RETURN_IF_ERROR(Multiply(job, rows, grad, head, product));
  return Weigh(job, rows, product, weights, grad_input);
}

// The weights are divided by the largest, which the GEMM multiplies back in float32. So equal
// weights leave x exact, and in fp16 small weights do not underflow.
absl::StatusOr<Steps::Weighted> Steps::WeighRows(std::span<const Part> parts, const HeadSum& sum,
                                                 Scratch& memory) {
  const Shapes& shapes = parts.front().job->shapes();
  const int64_t count = RowsOf(parts), columns = shapes.head.trained_columns();
  Weighted weighted = {.peak = memory.TakeArray<float>(1)};
  ABSL_RETURN_IF_ERROR(queue_.Zero(weighted.peak, sizeof(float)));
  for (const auto& [job, rows, weights] : parts) {
    ABSL_RETURN_IF_ERROR(queue_.FindPeak({weights.From(rows.begin), rows.size(), weighted.peak}));
  }
  const auto weigh = [&](bool ones, Matrix& out) -> absl::Status {
    out = memory.Take(shapes.head.dtype, count, ones ? 1 : columns);
    int64_t row = 0;
    for (const auto& [job, rows, weights] : parts) {
      const Matrix hidden =
          job->request().hidden.Columns(job->shapes().head.frozen_columns, columns);
      ABSL_RETURN_IF_ERROR(queue_.Gather({.in = ones ? Matrix{} : hidden,
                                          .source = job->arrays().source + rows.begin,
                                          .weights = weights.From(rows.begin),
                                          .peak = weighted.peak,
                                          .out = out.Rows(row, rows.size())}));
      row += rows.size();
    }
    return absl::OkStatus();
  };
  if (sum.weight.data != nullptr) ABSL_RETURN_IF_ERROR(weigh(/*ones=*/false, weighted.hidden));
  if (sum.bias.data != nullptr) ABSL_RETURN_IF_ERROR(weigh(/*ones=*/true, weighted.ones));
  if (shapes.is_fast()) {
    weighted.split = {memory.TakeFp8(shapes.vocab, count), memory.TakeFp8(columns, count),
                      memory.TakeBytes(shapes.IndexBytes(count)).data()};
  }
  return weighted;
}

absl::Status Steps::AddProduct(const Matrix& grad, const Weighted& weighted, HeadSum& sum) {
  if (!sum.written) ABSL_RETURN_IF_ERROR(ZeroFrom(grad.cols, sum));
  GemmArgs gemm = {.transpose_a = true,
                   .alpha = weighted.peak,
                   .accumulate = std::exchange(sum.written, true),
                   .scratch = workspace_.gemm,
                   .split = weighted.split};
  const auto add = [&](const Matrix& a, const Matrix& b, const Matrix& out) {
    std::tie(gemm.a, gemm.b, gemm.out) = std::tie(a, b, out);
    return queue_.Gemm(gemm);
  };
  if (sum.weight.data != nullptr) {
    ABSL_RETURN_IF_ERROR(add(grad, weighted.hidden, sum.weight.Rows(0, grad.cols)));
  }
  if (sum.bias.data == nullptr) return absl::OkStatus();
  return add(weighted.ones, grad, {sum.bias.data, DType::kFloat32, 1, grad.cols});
}

absl::Status Steps::AddPass(std::span<const Part> parts, std::byte* grad, HeadSum& sum) {
  Scratch scratch(workspace_.scratch);
  ABSL_ASSIGN_OR_RETURN(const Weighted weighted, WeighRows(parts, sum, scratch));
  return AddProduct(GradientOf(parts.front().job->shapes(), grad, RowsOf(parts)), weighted, sum);
}

absl::Status Steps::ZeroFrom(int64_t row, const HeadSum& sum) {
  for (const Matrix& whole : {sum.weight, sum.bias}) {
    if (whole.data == nullptr || row == whole.rows) continue;
    const Matrix rest = whole.Rows(row, whole.rows - row);
    ABSL_RETURN_IF_ERROR(queue_.Zero(rest.data, rest.bytes()));
  }
  return absl::OkStatus();
}

absl::Status Steps::Complete(HeadSum& sum) {
  return std::exchange(sum.written, true) ? absl::OkStatus() : ZeroFrom(0, sum);
}

absl::Status Steps::ThroughSum(const Matrix& room, HeadSum& out,
                               absl::FunctionRef<absl::Status(HeadSum&)> add) {
  HeadSum sum = out;
  if (room.data != nullptr) sum.weight = room.Rows(0, out.weight.rows);
  ABSL_RETURN_IF_ERROR(add(sum));
  ABSL_RETURN_IF_ERROR(Complete(sum));
  out.written = true;
  return room.data == nullptr ? absl::OkStatus() : queue_.Rescale({sum.weight, out.weight});
}

}  // namespace lossd::kernels

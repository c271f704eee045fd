#include "lossd/kernels/engine/made_up_teachers.h"

#include <utility>

#include "absl/status/status_macros.h"

namespace lossd::kernels {

absl::Status ScoreAgainstTopTokens(Queue& queue, const Job& job, int64_t first,
                                   const ProjectArgs& args) {
  const TopTokens& top = *job.plan().top_tokens;
  const Job::Arrays& arrays = job.arrays();
  const ScoreArgs& score = args.score;
  ABSL_RETURN_IF_ERROR(queue.Gemm(ToGemm(args.student, score.student, score.stride, args.scratch)));
  ABSL_RETURN_IF_ERROR(
      queue.SpreadTail({score, top.k, top.temperature, arrays.top_ids + first * top.k,
                        arrays.top_logits + first * top.k, arrays.top_log_tail + first}));
  return queue.Score(job.plan().function, score);
}

absl::Status ScoreAcrossTokenizers(Queue& queue, const Job& job, int64_t first,
                                   const ProjectArgs& args, SpanTerm* terms) {
  const Plan& plan = job.plan();
  ScoreArgs score = args.score;
  const auto project_and_sum = [&](bool is_student, const Projection& projection,
                                   LogitMap map) -> absl::Status {
    const int64_t stride = PaddedVocab(projection.weight.rows);
    ABSL_RETURN_IF_ERROR(queue.Gemm(ToGemm(projection, score.student, stride, args.scratch)));
    return queue.SumClasses({.spreads = is_student,
                             .lists = is_student ? plan.classes->student : plan.classes->teacher,
                             .numbers = job.arrays().class_lists,
                             .rows = score.rows,
                             .logits = score.student,
                             .logit_stride = stride,
                             .map = map,
                             .sharpness = SharpnessOf(plan.function),
                             .made_up = score.teacher,
                             .stride = score.stride});
  };
  ABSL_RETURN_IF_ERROR(project_and_sum(false, args.teacher, std::exchange(score.teacher_map, {})));
  ABSL_RETURN_IF_ERROR(project_and_sum(true, args.student, score.student_map));
  ABSL_RETURN_IF_ERROR(queue.MatchSpans(plan.function, {score, job.arrays().spans + first, terms}));
  score.span_terms = terms;
  return queue.Score(plan.function, score);
}

}  // namespace lossd::kernels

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
                                   const ProjectArgs& args, Scratch& scratch) {
  const Plan& plan = job.plan();
  const Job::Arrays& arrays = job.arrays();
  const float sharpness = SharpnessOf(plan.function);
  ScoreArgs score = args.score;
  const GatherClassesArgs gather = {
      .lists = plan.classes->teacher,
      .numbers = arrays.teacher_lists,
      .sources = arrays.class_sources,
      .logits = score.student,
      .map = std::exchange(score.teacher_map, {}),
      .sharpness = sharpness,
      .made_up = {score.teacher, DType::kFloat32, score.rows, score.vocab, score.stride}};
  const Projection transposed = {.rows = args.teacher.weight, .weight = args.teacher.rows};
  ABSL_RETURN_IF_ERROR(queue.Gemm(ToGemm(transposed, gather.logits, gather.pitch(), args.scratch)));
  ABSL_RETURN_IF_ERROR(queue.GatherClasses(gather));
  ABSL_RETURN_IF_ERROR(queue.Gemm(ToGemm(args.student, score.student, score.stride, args.scratch)));

  auto* const terms = scratch.TakeArray<SpanTerm>(score.rows);
  score.span_terms = terms;
  return queue.SpreadAndScore(
      plan.function,
      {.score = score,
       .classes = {plan.classes->student, arrays.student_lists, arrays.class_places, sharpness},
       .spans = arrays.spans + first,
       .terms = terms,
       .softmaxes = scratch.TakeArray<KnownSoftmax>(2 * score.rows)});
}

}  // namespace lossd::kernels

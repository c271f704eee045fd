#include "lossd/tests/fuzz/requests.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "lossd/tests/fuzz/mutate.h"

namespace lossd::fuzz {
namespace {

struct Shape {
  int64_t vocab;
  int64_t hidden;
  v1::DType dtype;

  int64_t row_bytes() const { return hidden * (dtype == v1::D_TYPE_FLOAT32 ? 4 : 2); }
};

// The even ones have a bias, and the last has a norm.
constexpr Shape kShapes[kHeads] = {{5, 4, v1::D_TYPE_FLOAT32},
                                   {5, 3, v1::D_TYPE_BFLOAT16},
                                   {70, 4, v1::D_TYPE_FLOAT16},
                                   {5, 2, v1::D_TYPE_FLOAT32}};

// Small numbers in any floating-point type, or else NaN.
std::string Noise(int64_t bytes, Choices& choices) {
  std::string noise(bytes, '\xff');
  if (choices.OneIn(16)) return noise;
  for (int64_t i = 0; i < bytes; ++i) {
    noise[i] = static_cast<char>(i % 2 == 0 ? i * 37 : 0x3d + i % 3 + i % 5 / 3 * 0x80);
  }
  return noise;
}

struct Tensor {
  v1::DType dtype;
  std::vector<int64_t> shape;
  std::string bytes;

  void Describe(v1::TensorSpec& spec) const {
    spec.set_dtype(dtype);
    spec.mutable_shape()->Assign(shape.begin(), shape.end());
  }
};

template <typename Value>
Tensor Filled(const std::vector<int64_t>& shape, Value value) {
  Tensor tensor = {sizeof(value(0)) == 8 ? v1::D_TYPE_INT64 : v1::D_TYPE_FLOAT32, shape};
  for (int64_t i = 0; i < shape[0] * (shape.size() == 2 ? shape[1] : 1); ++i) {
    const auto entry = value(i);
    tensor.bytes.append(reinterpret_cast<const char*>(&entry), sizeof(entry));
  }
  return tensor;
}

struct Batch {
  Shape head, teacher;
  int64_t rows, sequences;

  Tensor Make(v1::Input input, Choices& choices) const {
    const auto hidden = [&](const Shape& of) {
      return Tensor{of.dtype, {rows, of.hidden}, Noise(rows * of.row_bytes(), choices)};
    };
    const int seed = choices.Below(256);
    const auto reals = [&](const std::vector<int64_t>& shape, float usual) {
      return Filled(shape, [&](int64_t i) { return i + 240 == seed ? NAN : usual; });
    };
    switch (input) {
      case v1::INPUT_HIDDEN:
        return hidden(head);
      case v1::INPUT_TEACHER_HIDDEN:
        return hidden(teacher);
      case v1::INPUT_LABELS:
      case v1::INPUT_NLL_LABELS:
        return Filled({rows}, [&](int64_t i) { return seed >> i % 8 & 1 ? -100 : i % 5; });
      case v1::INPUT_SEQUENCE_OFFSETS:
        return Filled({sequences + 1}, [&](int64_t i) { return rows * i / sequences; });
      case v1::INPUT_DESIRABLE:
        return Filled({sequences}, [](int64_t i) { return i % 2; });
      case v1::INPUT_TEACHER_TOP_IDS:
        return Filled({rows, 2}, [&](int64_t i) { return (i + seed) % 6 - 1; });
      case v1::INPUT_TEACHER_TOP_LOG_PROBS:
        return reals({rows, 2}, -1);
      case v1::INPUT_CLASSES:
      case v1::INPUT_TEACHER_CLASSES:
        return Filled({head.vocab - seed % 2},
                      [&](int64_t i) { return (i + seed) % (1 + seed % 5); });
      case v1::INPUT_SPAN_POSITIONS:
        return Filled({rows}, [&](int64_t i) { return i % (1 + seed % 3); });
      case v1::INPUT_SPAN_WEIGHTS:
        return Filled({rows}, [&](int64_t i) { return i % (1 + seed % 3) == 0 ? 1.F : 0.F; });
      case v1::INPUT_CLASS_WEIGHTS:
        return reals({head.vocab}, 0.5);
      case v1::INPUT_REFERENCE_LOG_PROBS:
      case v1::INPUT_OLD_LOG_PROBS:
      case v1::INPUT_SPAN_LOG_PROBS:
        return reals({rows}, -1);
      case v1::INPUT_REFERENCE_SEQUENCE_LOG_PROBS:
      case v1::INPUT_KL_BASELINE:
      case v1::INPUT_ADVANTAGES:
      case v1::INPUT_SEQUENCE_SAMPLING_RATIOS:
        return reals({sequences}, seed % 2 == 0 ? 0.5 : -0.5);
      default:
        return reals({rows}, 0.5);
    }
  }
};

v1::DType FloatType(Choices& choices) { return static_cast<v1::DType>(1 + choices.Below(3)); }

void ChooseLoss(google::protobuf::Message& objective, Choices& choices) {
  const auto* kinds = objective.GetDescriptor();
  google::protobuf::Message& options = *objective.GetReflection()->MutableMessage(
      &objective, kinds->field(choices.Below(kinds->field_count())));
  while (choices.OneIn(3)) MutateField(options, choices);
}

v1::TeacherStates States(int rows, bool with_positions, Choices& choices) {
  v1::TeacherStates states;
  const int tokens = with_positions ? 1 + choices.Below(8) : rows;
  *states.mutable_tokens() = Tokens(tokens, choices);
  for (int row = 0; with_positions && row < rows; ++row) states.add_positions(row * 3 % tokens);
  return states;
}

// The inputs that the objective needs, and at times another. May name teachers in the header.
std::vector<v1::Input> ChooseInputs(v1::ComputeHeader& header, int rows, Choices& choices) {
  const v1::Objective& loss = header.objective();
  const bool divergence = loss.kind_case() <= v1::Objective::kCosine;
  std::vector<v1::Input> inputs;
  if (header.has_head()) inputs.push_back(v1::INPUT_HIDDEN);
  if (!divergence || choices.OneIn(2)) inputs.push_back(v1::INPUT_LABELS);
  if (loss.kind_case() >= v1::Objective::kDpo) inputs.push_back(v1::INPUT_SEQUENCE_OFFSETS);
  if (loss.has_kto()) inputs.push_back(v1::INPUT_DESIRABLE);
  if (loss.has_grpo()) inputs.push_back(v1::INPUT_ADVANTAGES);
  if (divergence || loss.has_dpo() || loss.has_kto() || loss.has_grpo()) {
    const int source = choices.Below(4);
    if (source == 0) {
      inputs.push_back(v1::INPUT_TEACHER_HIDDEN);
    } else if (source == 1 && divergence) {
      inputs.insert(inputs.end(), {v1::INPUT_TEACHER_TOP_IDS, v1::INPUT_TEACHER_TOP_LOG_PROBS});
    } else if (source == 1) {
      inputs.push_back(v1::INPUT_REFERENCE_LOG_PROBS);
    } else {
      *header.mutable_teacher_states() = States(rows, source == 3, choices);
    }
    if (source != 1 && divergence && choices.OneIn(2)) {
      inputs.insert(inputs.end(),
                    {v1::INPUT_CLASSES, v1::INPUT_TEACHER_CLASSES, v1::INPUT_SPAN_POSITIONS,
                     v1::INPUT_SPAN_WEIGHTS, v1::INPUT_SPAN_LOG_PROBS});
    }
  }
  while (choices.OneIn(4)) {
    inputs.push_back(static_cast<v1::Input>(3 + choices.Below(v1::Input_MAX - 2)));
  }
  return inputs;
}

void ChooseOutputs(v1::ComputeHeader& header, bool has_bias, Choices& choices) {
  const bool to_sum = choices.OneIn(2);
  for (const auto output : {v1::OUTPUT_GRAD_INPUT, v1::OUTPUT_GRAD_WEIGHT, v1::OUTPUT_GRAD_BIAS}) {
    if (choices.OneIn(4) || (output == v1::OUTPUT_GRAD_BIAS && !has_bias)) continue;
    v1::OutputSpec& spec = *header.add_outputs();
    spec.set_output(output);
    if (!to_sum) spec.set_dtype(static_cast<v1::DType>(choices.Below(4)));
    if (output == v1::OUTPUT_GRAD_INPUT) continue;
    header.set_await_backward(choices.OneIn(3));
    if (!to_sum) continue;
    header.mutable_contribution()->set_accumulator(header.head().name());
    header.mutable_contribution()->set_id(std::to_string(choices.Below(3)));
  }
}

}  // namespace

v1::HeadRef HeadNamed(int head) {
  v1::HeadRef ref;
  ref.set_name(std::to_string(head));
  ref.set_version(std::string(16, 0));
  return ref;
}

std::deque<v1::PutHeadRequest> Upload(int head, Choices& choices) {
  const Shape& shape = kShapes[head];
  std::deque<v1::PutHeadRequest> messages(2);
  v1::PutHeadHeader& header = *messages[0].mutable_header();
  v1::HeadSpec& spec = *header.mutable_spec();
  *spec.mutable_ref() = HeadNamed(head);
  Tensor{shape.dtype, {shape.vocab, shape.hidden}}.Describe(*spec.mutable_weight());
  spec.set_has_bias(head % 2 == 0);
  if (head == 2) spec.set_softcap(3);
  if (head == 3) {
    v1::NormSpec& norm = *spec.mutable_norm();
    norm.set_kind(static_cast<v1::NormKind>(1 + choices.Below(4)));
    norm.kind() == v1::NORM_KIND_DYT ? norm.set_alpha(0.5) : norm.set_eps(1e-6);
    header.set_norm_weight(Noise(shape.hidden * 4, choices));
  }
  header.set_keep(choices.OneIn(4));
  const int part = choices.Below(3);
  header.mutable_rows()->set_begin(part == 1 ? 2 : 0);
  header.mutable_rows()->set_end(part == 2 ? 2 : shape.vocab);
  const int64_t rows = header.rows().end() - header.rows().begin();
  const std::string weight = Noise(rows * shape.row_bytes(), choices);
  messages[0].set_weight(weight.substr(0, 3));
  messages[1].set_weight(weight.substr(3));
  if (spec.has_bias()) messages[1].set_bias(Noise(rows * 4, choices));
  return messages;
}

std::deque<v1::ComputeRequest> Call(Choices& choices) {
  v1::ComputeRequest first;
  v1::ComputeHeader& header = *first.mutable_header();
  ChooseLoss(*header.mutable_objective(), choices);

  const int head = choices.Of({0, 0, 0, 1, 1, 2, 2, 3});
  const int teacher = choices.Below(kHeads);
  const int rows = choices.Of({4, 0, 1, 2, 7, 12, 40, 4, 1, 2, 7, 150});
  const Batch batch = {kShapes[head], kShapes[teacher], rows, choices.Of({2, 4})};
  header.set_lanes(choices.Of({0, 0, 0, 0, 0, 0, 1, 2}));
  if (choices.OneIn(8)) {
    if (!choices.OneIn(2)) header.mutable_objective()->mutable_log_probs();
    *header.mutable_states() = States(rows, choices.OneIn(2), choices);
  } else {
    *header.mutable_head() = HeadNamed(head);
    ChooseOutputs(header, head % 2 == 0, choices);
  }

  std::deque<v1::ComputeRequest> messages;
  for (const v1::Input input : ChooseInputs(header, rows, choices)) {
    if (input == v1::INPUT_TEACHER_HIDDEN) *header.mutable_teacher_head() = HeadNamed(teacher);
    const Tensor tensor = batch.Make(input, choices);
    v1::InputSpec& spec = *header.add_inputs();
    spec.set_input(input);
    tensor.Describe(*spec.mutable_tensor());
    const size_t step = std::max<size_t>(tensor.bytes.size() / choices.Of({1, 1, 2, 3}), 1);
    const bool backwards = choices.OneIn(2);
    for (size_t at = 0; at < tensor.bytes.size(); at += step) {
      v1::InputPiece& piece =
          *(backwards ? messages.emplace_front() : messages.emplace_back()).mutable_piece();
      piece.set_input(input);
      piece.set_offset(static_cast<int64_t>(at));
      piece.set_data(tensor.bytes.substr(at, step));
    }
  }
  header.set_cut_vocab(header.has_teacher_head() || header.has_teacher_states());
  if (header.await_backward()) {
    v1::Backward& backward = *messages.emplace_back().mutable_backward();
    if (choices.OneIn(2)) backward.set_row_scales(Noise(rows * 4, choices));
  }
  messages.push_front(first);
  return messages;
}

std::deque<v1::ComputeDistributionRequest> DistributionCall(Choices& choices) {
  std::deque<v1::ComputeDistributionRequest> messages(1);
  v1::DistributionHeader& header = *messages[0].mutable_header();
  ChooseLoss(*header.mutable_objective(), choices);
  const bool divergence = !header.objective().has_cross_entropy();
  const int64_t vocab = choices.Of({5, 8, 37});
  const Shape student = {vocab, vocab, FloatType(choices)};
  const Shape teacher = {vocab, divergence ? vocab : 0, FloatType(choices)};
  const Batch batch = {student, teacher, choices.Of({4, 0, 1, 7})};
  Tensor{student.dtype, {batch.rows, vocab}}.Describe(*header.mutable_student());
  if (divergence) Tensor{teacher.dtype, {batch.rows, vocab}}.Describe(*header.mutable_teacher());
  if (!divergence || choices.OneIn(2))
    header.set_labels(batch.Make(v1::INPUT_LABELS, choices).bytes);
  if (choices.OneIn(2)) {
    divergence ? header.set_elements_dtype(FloatType(choices))
               : header.set_class_weights(batch.Make(v1::INPUT_CLASS_WEIGHTS, choices).bytes);
  }
  header.set_grad_dtype(static_cast<v1::DType>(choices.Below(4)));
  header.set_block_rows(choices.Of({3, 1, 40}));
  header.mutable_rows()->set_begin(choices.OneIn(3) ? batch.rows / 2 : 0);
  header.mutable_rows()->set_end(batch.rows);
  for (int64_t row = header.rows().begin(); row < batch.rows; row += header.block_rows()) {
    const int64_t rows = std::min(header.block_rows(), batch.rows - row);
    v1::DistributionBlock& block = *messages.emplace_back().mutable_block();
    block.set_student(Noise(rows * student.row_bytes(), choices));
    block.set_teacher(Noise(rows * teacher.row_bytes(), choices));
  }
  return messages;
}

v1::ReadAccumulatorRequest Read(Choices& choices) {
  v1::ReadAccumulatorRequest request;
  request.set_name(std::to_string(choices.Of({0, 0, 1, 2})));
  request.set_expected_contributions(choices.Of({1, 1, 2, 3}));
  request.set_bias(choices.OneIn(3));
  request.set_dtype(FloatType(choices));
  request.set_keep_open(choices.OneIn(2));
  return request;
}

v1::ReadTeacherHeadRequest HeadRead(Choices& choices) {
  v1::ReadTeacherHeadRequest request;
  request.mutable_teacher()->set_name(std::to_string(choices.Of({1, 1, 0, 2, 3})));
  if (choices.OneIn(2)) {
    request.mutable_rows()->set_begin(choices.Below(3));
    request.mutable_rows()->set_end(choices.Of({5, 2, 70}));
  }
  return request;
}

v1::ReadTeacherStatesRequest StatesRead(Choices& choices) {
  v1::ReadTeacherStatesRequest request;
  *request.mutable_tokens() = Tokens(choices.Of({4, 7, 40, 0}), choices);
  return request;
}

v1::TeachRequest Registration(int teacher, Choices& choices) {
  v1::TeachRequest request;
  v1::TeacherSpec& spec = *request.mutable_spec();
  spec.set_name(std::to_string(teacher));
  spec.set_version(std::string(16, choices.OneIn(4) ? 1 : 0));
  *spec.mutable_head() = HeadNamed(teacher);
  return request;
}

std::deque<v1::TeachRequest> Answer(int teacher, const v1::TeacherSequence& sequence,
                                    Choices& choices) {
  std::deque<v1::TeachRequest> messages(1);
  if (choices.OneIn(16)) {
    *messages[0].mutable_failure()->mutable_token_ids() = sequence.token_ids();
    return messages;
  }
  const std::string states =
      Noise(sequence.token_ids_size() * kShapes[teacher].row_bytes(), choices);
  *messages[0].mutable_states()->mutable_token_ids() = sequence.token_ids();
  messages[0].mutable_states()->set_data(states.substr(0, 3));
  messages.emplace_back().mutable_states()->set_data(states.substr(3));
  return messages;
}

v1::TeacherTokens Tokens(int count, Choices& choices) {
  v1::TeacherTokens tokens;
  tokens.add_teachers()->set_name("1");
  if (choices.OneIn(3)) tokens.add_teachers()->set_name(std::to_string(choices.Below(kHeads)));
  while (count > 0) {
    v1::TeacherSequence& sequence = *tokens.add_sequences();
    sequence.set_teacher(choices.Below(tokens.teachers_size()));
    const int length = std::min(count, choices.Of({40, 4, 2, 1}));
    sequence.mutable_token_ids()->resize(length, choices.Below(3));
    if (choices.OneIn(4)) {
      for (int end = 0; end < 2; ++end) sequence.add_scored(choices.Below(length + 1));
    }
    count -= length;
  }
  return tokens;
}

}  // namespace lossd::fuzz

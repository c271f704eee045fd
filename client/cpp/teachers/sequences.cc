#include "lossd/client/teachers/sequences.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lossd/client/teachers/lookup.h"
#include "lossd/client/tensors/views.h"
#include "lossd/kernels/api/checks.h"

namespace lossd::client::internal {
namespace {

using Integers = std::vector<int64_t>;

absl::StatusOr<Integers> MaskOf(std::string_view name, const std::optional<TensorView>& view,
                                const TensorView& ids, int64_t entries) {
  if (!view) return Integers(entries, 1);
  if (view->shape != ids.shape) {
    return absl::InvalidArgumentError(absl::StrFormat("%s has shape [%s], but input_ids [%s]", name,
                                                      absl::StrJoin(view->shape, ", "),
                                                      absl::StrJoin(ids.shape, ", ")));
  }
  ABSL_ASSIGN_OR_RETURN(Integers mask, CopyIntegers(name, *view));
  if (std::ranges::all_of(mask, [](int64_t bit) { return bit == 0 || bit == 1; })) return mask;
  return absl::InvalidArgumentError(
      absl::StrFormat("%s must hold only 0 and 1%s", name,
                      name == "scored" ? "" : "; for packed sequences set sequence_offsets"));
}

// Marks the token that is to be added next.
void ScoreNext(v1::TeacherSequence& sequence) {
  const int token = sequence.token_ids_size();
  auto& bounds = *sequence.mutable_scored();
  if (!bounds.empty() && *bounds.rbegin() == token) {
    bounds.RemoveLast();
  } else {
    bounds.Add(token);
  }
  bounds.Add(token + 1);
}

absl::StatusOr<Integers> OffsetsOf(const TeacherTokens& tokens, int64_t entries) {
  Integers offsets;
  if (!tokens.sequence_offsets) {
    for (int64_t i = 0; i <= CountRows(tokens.input_ids); ++i) {
      offsets.push_back(i * tokens.input_ids.shape.back());
    }
    return offsets;
  }
  ABSL_ASSIGN_OR_RETURN(offsets, CopyIntegers("sequence_offsets", *tokens.sequence_offsets));
  ABSL_RETURN_IF_ERROR(kernels::CheckOffsets(offsets, entries, "tokens"));
  return offsets;
}

}  // namespace

int64_t CountScored(const v1::TeacherSequence& sequence) {
  if (sequence.scored().empty()) return sequence.token_ids_size();
  int64_t rows = 0;
  for (int i = 0; i < sequence.scored_size(); i += 2) {
    rows += sequence.scored(i + 1) - sequence.scored(i);
  }
  return rows;
}

absl::StatusOr<Sequences> Sequences::Pack(const TeacherTokens& tokens) {
  ABSL_ASSIGN_OR_RETURN(const Integers ids, CopyIntegers("input_ids", tokens.input_ids));
  if (tokens.input_ids.shape.size() > 2) {
    return absl::InvalidArgumentError("input_ids must be [sequences, length] or [length]");
  }
  ABSL_ASSIGN_OR_RETURN(const Integers mask, MaskOf("attention_mask", tokens.attention_mask,
                                                    tokens.input_ids, std::ssize(ids)));
  ABSL_ASSIGN_OR_RETURN(const Integers scored,
                        MaskOf("scored", tokens.scored, tokens.input_ids, std::ssize(ids)));
  ABSL_ASSIGN_OR_RETURN(const Integers offsets, OffsetsOf(tokens, std::ssize(ids)));
  const int64_t count = std::ssize(offsets) - 1;
  const int64_t teachers = std::ssize(tokens.teachers);
  if (teachers == 0 || (teachers != 1 && teachers != count)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "there are %d teachers for %d sequences; give one, or one for each", teachers, count));
  }

  Sequences packed;
  packed.places_.resize(ids.size());
  const std::vector<int> numbers = packed.AddTeachers(tokens.teachers);
  for (int i = 0; i < count; ++i) {
    const v1::TeacherSpec& spec = tokens.teachers[i % teachers].info().spec();
    v1::TeacherSequence& sequence = *packed.tokens_.add_sequences();
    sequence.set_teacher(numbers[i % teachers]);
    for (int64_t entry = offsets[i]; entry < offsets[i + 1]; ++entry) {
      if (mask[entry] == 0) continue;
      if (ids[entry] < 0 || ids[entry] >= spec.input_vocab()) {
        return absl::InvalidArgumentError(
            absl::StrFormat("input_ids has %d at position %d of sequence %d, but the teacher "
                            "\"%s\" takes ids in [0, %d)",
                            ids[entry], entry - offsets[i], i, spec.name(), spec.input_vocab()));
      }
      if (scored[entry] == 1) {
        packed.places_[entry] = {i, sequence.token_ids_size()};
        ScoreNext(sequence);
      }
      sequence.add_token_ids(static_cast<int32_t>(ids[entry]));
    }
    if (sequence.scored().empty()) sequence.clear_token_ids();
    if (CountScored(sequence) == sequence.token_ids_size()) sequence.clear_scored();
  }
  return packed;
}

std::vector<int> Sequences::AddTeachers(std::span<const Teacher> teachers) {
  std::vector<int> numbers;
  for (const Teacher& teacher : teachers) {
    const v1::TeacherSpec& spec = teacher.info().spec();
    const auto& known = tokens_.teachers();
    const auto found = std::find_if(known.begin(), known.end(), [&](const v1::TeacherRef& ref) {
      return ref.name() == spec.name() && ref.version() == spec.version();
    });
    numbers.push_back(static_cast<int>(found - known.begin()));
    if (found == known.end()) *tokens_.add_teachers() = RefOf(spec);
  }
  return numbers;
}

RowSelection Sequences::Scored() const {
  return RowSelection::Where(entries(),
                             [&](int64_t entry) { return places_[entry].sequence != kNoState; });
}

v1::TeacherTokens Sequences::All() const {
  v1::TeacherTokens all;
  *all.mutable_teachers() = tokens_.teachers();
  for (const v1::TeacherSequence& sequence : tokens_.sequences()) {
    if (!sequence.token_ids().empty()) *all.add_sequences() = sequence;
  }
  return all;
}

absl::StatusOr<v1::TeacherStates> Sequences::Select(std::span<const int64_t> entry_of_row,
                                                    const RowSelection& live) const {
  v1::TeacherStates states;
  *states.mutable_tokens()->mutable_teachers() = tokens_.teachers();
  std::vector<int> starts(tokens_.sequences_size(), -1);  // Among the tokens that are sent.
  int sent = 0;
  for (const RowSelection::Run& run : live.runs()) {
    for (int64_t row = run.begin; row < run.begin + run.rows; ++row) {
      const int64_t entry = entry_of_row[row];
      if (entry < 0 || entry >= entries()) {
        return absl::InvalidArgumentError(
            absl::StrFormat("teacher_positions has %d in row %d, but input_ids has %d entries",
                            entry, row, entries()));
      }
      const auto [sequence, position] = places_[entry];
      if (sequence == kNoState) return kernels::PaddedRowError(row);
      if (starts[sequence] < 0) {
        starts[sequence] = sent;
        sent += tokens_.sequences(sequence).token_ids_size();
        *states.mutable_tokens()->add_sequences() = tokens_.sequences(sequence);
      }
      states.add_positions(starts[sequence] + position);
    }
  }
  return states;
}

}  // namespace lossd::client::internal

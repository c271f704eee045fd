#ifndef LOSSD_KERNELS_ENGINE_SHAPES_H_
#define LOSSD_KERNELS_ENGINE_SHAPES_H_

#include <algorithm>
#include <cstdint>
#include <optional>

#include "lossd/kernels/engine/workspace.h"
#include "lossd/kernels/head.h"
#include "lossd/kernels/losses/spans.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/rough.h"
#include "lossd/kernels/split_rows.h"

namespace lossd::kernels {

// When the gradient from upstream comes.
enum class Arrival : uint8_t {
  kKnown,  // It is the request's upstream_scale, and the gradients' memory is there from the start.
  kNumber,  // With the backward pass, as one number.
  kPerRow,  // Likewise, with one for each input row. Not for a loss on sequences.
};

// The gradients that a call is to give.
struct Wanted {
  std::optional<DType> grad_input;
  std::optional<DType> grad_weight;
  bool grad_bias = false;  // In float32.
  bool adds = false;       // The head's are added to a float32 sum that is there already.
  Arrival upstream = Arrival::kKnown;

  bool head() const { return grad_weight || grad_bias; }
};

// All that a schedule depends on, with the memory that each step takes.
struct Shapes {
  static constexpr int64_t kSlackBytes = 8 * kAlignment;  // For the alignment of a step's parts.

  Wanted wanted;
  HeadSpec head;
  Precision precision = Precision::kExact;
  int64_t input_rows = 0;
  int64_t rows = 0;            // Those that are scored.
  int64_t vocab = 0;           // The head's, unless every teacher cuts it.
  int64_t teacher_hidden = 0;  // Of the widest teacher or reference.
  bool needs_teacher = false;  // G cannot be made again without projecting it.
  bool on_sequences = false;   // The rows' weights come from the host, once all have been scored.
  bool can_replay = false;     // See tape.h.
  bool is_cuda = false;
  int logit_sides = 0;           // The rows of logits that scoring one row takes.
  int64_t gather_row_bytes = 0;  // For the copies of hidden states that it takes.
  int64_t tile_row_bytes = 0;    // See fusion.h.
  int64_t rough_bytes = 0;       // See rough.h. 0 if it must project exactly.
  int64_t teacher_vocab = 0;  // If it has another tokenizer. Its logits take the student's place.
  int64_t span_rows = 1;      // The most rows that share a term, and so must be in one slice.

  int64_t stride() const { return PaddedVocab(vocab); }
  bool is_fast() const { return precision == Precision::kFast; }
  int64_t gradient_row_bytes() const { return GradientRowBytes(precision, stride(), head.dtype); }

  // Of a grad_weight of the call's own.
  int64_t WeightGradientRowBytes() const {
    return wanted.grad_weight && !wanted.adds ? head.trained_columns() * SizeOf(*wanted.grad_weight)
                                              : 0;
  }
  int64_t WeightGradientBytes() const { return head.vocab * WeightGradientRowBytes(); }

  // Whether one GEMM without an earlier sum can round to grad_weight's dtype as it writes.
  bool OnePassCanWrite() const {
    return wanted.grad_weight == DType::kFloat32 ||
           ((!is_fast() || is_cuda) && wanted.grad_weight == head.dtype);
  }

  // Whether a row's weight is known, but for one factor, before the row is scored.
  bool knows_weights() const { return !on_sequences && wanted.upstream != Arrival::kPerRow; }

  // Of Steps::Project, for a slice of that many rows: its logits, and the rest.
  int64_t StudentLogits(int64_t slice) const {
    return std::max(slice * stride(),
                    RoundUp(slice, GatherClassesArgs::kRowMultiple) * PaddedVocab(teacher_vocab));
  }
  int64_t LogitBytes(int64_t slice) const {
    return ((logit_sides - 1) * slice * stride() + StudentLogits(slice)) * 4;
  }
  int64_t ProjectBytes(int64_t slice) const {
    const int64_t of_span = teacher_vocab > 0 ? AcrossArgs::kRowBytes : 0;
    return slice * (gather_row_bytes + tile_row_bytes + of_span) + kSlackBytes;
  }

  // Of Steps::Replay, with its logits.
  int64_t ReplayBytes(int64_t slice, int64_t columns) const {
    return slice * (gather_row_bytes + logit_sides * columns * 4) + kSlackBytes;
  }

  // Of Steps::AddInput, and of the head in fp8 that it takes with Precision::kFast.
  int64_t ProductBytes(int64_t chunk) const { return chunk * head.hidden * 4 + kSlackBytes; }
  int64_t Fp8HeadBytes() const { return is_fast() ? Fp8Operand::Bytes(head.hidden, vocab) : 0; }

  // Of Steps::AddPass, and of its LargeByColumn.
  int64_t IndexBytes(int64_t pass) const {
    return is_fast() && is_cuda ? LargeByColumn{nullptr, pass, vocab}.bytes() : 0;
  }
  int64_t PassBytes(int64_t pass) const {
    const int64_t rounded = is_fast() ? RoundUp(pass, kFp8Multiple) * (head.hidden + vocab) : 0;
    return pass * (head.hidden + 1) * SizeOf(head.dtype) + rounded + IndexBytes(pass) + kSlackBytes;
  }
};

// How rows are cut so that they fit in memory.
struct Tiling {
  // More rows of hidden states would not stay in the L2 cache while a projection goes over the
  // head.
  static constexpr int64_t kMaxSliceRows = 2048;
  static_assert(kMaxSliceRows <= kMaxRoughSliceRows);
  static constexpr int64_t kTileRows = 256;  // A GEMM pays for whole tiles.

  int64_t chunk_rows = 0;  // Their G is made at once, and one GEMM gives their dx.
  int64_t slice_rows = 0;  // Of a chunk, those whose logits exist at once.

  // The size of the fewest equal parts of `rows` that are at most `most`, in whole tiles if
  // possible.
  static int64_t EvenPart(int64_t rows, int64_t most) {
    if (rows <= most) return std::max<int64_t>(rows, 1);
    const int64_t unit = most >= kTileRows ? kTileRows : 1;
    return RoundUp(CeilDiv(rows, CeilDiv(rows, most / unit * unit)), unit);
  }

  static Tiling Of(int64_t rows, int64_t most_in_chunk, int64_t most_in_slice) {
    const int64_t chunk_rows = EvenPart(rows, most_in_chunk);
    return {chunk_rows, EvenPart(chunk_rows, std::min(most_in_slice, kMaxSliceRows))};
  }

  Tiling WithRoomFor(int64_t span_rows) const {
    return {std::max(chunk_rows, span_rows), std::max(slice_rows, span_rows)};
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ENGINE_SHAPES_H_

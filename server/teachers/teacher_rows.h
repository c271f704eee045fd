#ifndef LOSSD_SERVER_TEACHERS_TEACHER_ROWS_H_
#define LOSSD_SERVER_TEACHERS_TEACHER_ROWS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/request.h"
#include "lossd/server/teachers/state_cache.h"
#include "lossd/server/teachers/teacher.h"

namespace lossd::server {

// Which teacher's state each row of a call takes, and the way from the cache to the device.
class TeacherRows {
 public:
  // Rows that are copied at once. They have one teacher.
  struct Block {
    int64_t begin = 0;
    int64_t end = 0;
    int64_t device_offset = 0;
  };

  // `positions` index the queries' tokens, end to end; if there are none, each scored one is a row.
  // That must make `expected_rows`, if given. `fallback` is the teacher of a call without rows.
  static absl::StatusOr<TeacherRows> Create(const std::vector<TeacherQuery>& queries,
                                            std::span<const int32_t> positions,
                                            std::optional<int64_t> expected_rows,
                                            const Teacher& fallback);

  // Of the one buffer that holds all the rows.
  int64_t device_bytes() const { return device_bytes_; }

  // The rows as the engine takes them, given that buffer. Their data is null if it is.
  std::vector<kernels::TeacherSpan> Spans(std::byte* buffer) const;

  std::vector<Block> Blocks() const;

  // Blocks for the copy. `sequences` are the queries' own, and ready.
  absl::Status Copy(const Block& block, std::span<const SequencePtr> sequences,
                    kernels::Backend& backend, std::byte* buffer) const;

 private:
  struct Row {
    int32_t query;
    int32_t token;
  };
  struct Span {
    kernels::TeacherSpan span;
    int64_t device_offset;
  };

  void StartSpan(const Teacher& teacher);

  std::vector<Row> rows_;
  std::vector<Span> spans_;
  int64_t device_bytes_ = 0;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TEACHERS_TEACHER_ROWS_H_

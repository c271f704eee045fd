#ifndef LOSSD_SERVER_CALLS_CALL_INPUTS_H_
#define LOSSD_SERVER_CALLS_CALL_INPUTS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "lossd/kernels/matrix.h"
#include "lossd/server/base/range_set.h"

namespace lossd::server {

// Where each of a call's inputs goes, and how much of it has come. A piece is claimed, then copied
// without a lock, and then marked as arrived. Not thread-safe.
class CallInputs {
 public:
  struct Destination {
    std::byte* data;
    bool on_device;
  };

  void AddHidden(const std::string& name, const kernels::Matrix& matrix);
  void AddSmall(const std::string& name, void* data, int64_t bytes);

  // Teachers' states are an input too, which comes by rows from the cache and not from the client.
  void AddTeacherRows() { teacher_rows_.emplace(); }
  void MarkTeacherRowsArrived(int64_t begin, int64_t end) { teacher_rows_->Add(begin, end); }

  // INVALID_ARGUMENT if the input is not declared, or the bytes overrun it or were sent before.
  absl::StatusOr<Destination> Claim(std::string_view name, int64_t offset, int64_t bytes);
  void MarkArrived(std::string_view name, int64_t offset, int64_t bytes);

  // The separate ranges of bytes that have been claimed, over all inputs.
  int64_t ranges() const;

  bool small_complete() const;

  // The leading rows that are whole in every hidden input, and in the teachers' states.
  int64_t rows_arrived() const;

  // INVALID_ARGUMENT, naming an input of the client's that is not whole.
  absl::Status CheckComplete() const;
  bool complete() const;

 private:
  struct Input {
    std::byte* data = nullptr;
    int64_t bytes = 0;
    int64_t row_bytes = 0;  // 0 for a small input, which is on the host.
    RangeSet claimed;
    RangeSet arrived;

    bool complete() const { return arrived.Prefix() == bytes; }
  };

  std::map<std::string, Input, std::less<>> inputs_;
  std::optional<RangeSet> teacher_rows_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_CALL_INPUTS_H_

// The head's gradient is written from its first row to its last. Their columns of G are those that
// were kept, then those that are made again in the gradient's unwritten part, and last those that
// are made again in the workspace's tiles.

#include "lossd/kernels/engine/by_columns.h"

#include <algorithm>
#include <optional>

#include "absl/status/status_macros.h"
#include "lossd/kernels/engine/steps.h"
#include "lossd/kernels/fusion.h"

namespace lossd::kernels {
namespace {

constexpr int64_t kGroupColumns = int64_t{kSwizzledTiles} * kTileColumns;
constexpr int64_t kMaxBorrowedGroups = 16;

// Where a part of G is made again.
struct Room {
  Workspace steps;
  std::byte* grad = nullptr;
  std::span<std::byte> weighted;
  Matrix sum;
  int64_t rows = 0;
  int64_t columns = 0;
};

class ColumnPass {
 public:
  ColumnPass(const Job& job, Queue& queue, const Schedule::Saved& saved,
             const Schedule::Working& working, Upstream upstream, const HeadSum& out)
      : job_(job),
        shapes_(job.shapes()),
        queue_(queue),
        saved_(saved),
        working_(working),
        upstream_(upstream),
        out_(out) {}

  absl::Status Run(const Schedule& schedule) {
    const Schedule::Borrowed borrowed = schedule.LayOutBorrowed(shapes_, out_.weight);
    if (schedule.borrows) {
      ABSL_RETURN_IF_ERROR(AddKept(borrowed));
      while (const std::optional<Room> room = Unwritten(borrowed.weighted)) {
        ABSL_RETURN_IF_ERROR(AddAgain(*room));
      }
    }
    weighted_.reset();
    const Room tile = {working_.steps, working_.grad,      working_.weighted,
                       working_.sum,   schedule.tile_rows, schedule.tile_columns};
    while (done_ < shapes_.head.vocab) ABSL_RETURN_IF_ERROR(AddAgain(tile));
    return absl::OkStatus();
  }

 private:
  // The next rows of the head's gradient.
  HeadSum Take(int64_t count) {
    const auto rows_of = [&](const Matrix& whole) {
      return whole.data == nullptr ? whole : whole.Rows(done_, count);
    };
    const HeadSum part = {rows_of(out_.weight), rows_of(out_.bias), out_.written};
    done_ += count;
    return part;
  }

  absl::Status AddKept(const Schedule::Borrowed& borrowed) {
    Steps steps(queue_, working_.steps);
    Scratch memory(borrowed.weighted);
    ABSL_ASSIGN_OR_RETURN(
        const Steps::Weighted weighted,
        steps.WeighRows({{{&job_, {0, shapes_.rows}, job_.Weights(upstream_)}}}, out_, memory));
    for (const Matrix& grad : {borrowed.kept, saved_.kept}) {
      if (grad.cols == 0) continue;
      HeadSum part = Take(grad.cols);
      ABSL_RETURN_IF_ERROR(steps.AddProduct(grad, weighted, part));
    }
    return absl::OkStatus();
  }

  // For all the rows of as many columns as leave room for their own gradient, before `weighted`.
  std::optional<Room> Unwritten(std::span<std::byte> weighted) const {
    auto* const start = static_cast<std::byte*>(out_.weight.data);
    for (int64_t groups = kMaxBorrowedGroups; groups > 0; --groups) {
      const int64_t columns = groups * kGroupColumns;
      const int64_t of_grad =
          RoundUp(shapes_.rows * columns * SizeOf(shapes_.head.dtype), kAlignment);
      const int64_t of_steps = RoundUp(shapes_.ReplayBytes(shapes_.rows, columns), kAlignment);
      const int64_t written = RoundUp((done_ + columns) * out_.weight.row_bytes(), kAlignment);
      if (written + of_grad + of_steps > weighted.data() - start) continue;
      Scratch memory(std::span(start + written, weighted.data()));
      return Room{.steps = {working_.steps.gemm, memory.TakeBytes(of_steps)},
                  .grad = memory.TakeBytes(of_grad).data(),
                  .weighted = weighted,
                  .rows = shapes_.rows,
                  .columns = columns};
    }
    return std::nullopt;
  }

  absl::Status AddAgain(const Room& room) {
    const int64_t count = std::min(room.columns, shapes_.head.vocab - done_);
    // Past a vocabulary that is cut there are none.
    const Range columns = {done_, std::min(done_ + count, shapes_.vocab)};
    HeadSum part = Take(count);
    Steps steps(queue_, room.steps);
    return steps.ThroughSum(room.sum, part, [&](HeadSum& sum) -> absl::Status {
      for (int64_t row = 0; row < shapes_.rows && columns.size() > 0; row += room.rows) {
        const Range rows = {row, std::min(row + room.rows, shapes_.rows)};
        ABSL_RETURN_IF_ERROR(AddTile(steps, room, rows, columns, sum));
      }
      return absl::OkStatus();
    });
  }

  absl::Status AddTile(Steps& steps, const Room& room, Range rows, Range columns, HeadSum& sum) {
    ABSL_ASSIGN_OR_RETURN(
        const Matrix grad,
        steps.Replay(job_, rows, columns,
                     {.grad = room.grad, .stats = working_.stats, .tapes = saved_.tapes}));
    if (!weighted_ || rows.size() < shapes_.rows) {  // Else they are still there.
      RowWeights weights = job_.Weights(upstream_);
      weights.stats = working_.stats;
      Scratch memory(room.weighted);
      ABSL_ASSIGN_OR_RETURN(weighted_, steps.WeighRows({{{&job_, rows, weights}}}, sum, memory));
    }
    return steps.AddProduct(grad, *weighted_, sum);
  }

  const Job& job_;
  const Shapes& shapes_;
  Queue& queue_;
  const Schedule::Saved& saved_;
  const Schedule::Working& working_;
  Upstream upstream_;
  HeadSum out_;
  int64_t done_ = 0;  // The rows of the head's gradient.
  std::optional<Steps::Weighted> weighted_;
};

}  // namespace

absl::Status AddByColumns(const Job& job, const Schedule& schedule, Queue& queue,
                          const Schedule::Saved& saved, const Schedule::Working& working,
                          Upstream upstream, HeadSum& out) {
  ColumnPass pass(job, queue, saved, working, upstream, out);
  out.written = true;
  return pass.Run(schedule);
}

}  // namespace lossd::kernels

#include "lossd/client/tensors/packed_rows.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/client/tensors/views.h"
#include "lossd/client/transport/parallel.h"

namespace lossd::client::internal {
namespace {

// gRPC copies shorter stretches than this anyway.
constexpr size_t kMinLoanBytes = 512;

class Copy final : public Storage {
 public:
  explicit Copy(int64_t bytes) : data_(std::make_unique_for_overwrite<char[]>(bytes)) {}

  bool IsSnapshot() const override { return true; }
  char* data() const { return data_.get(); }

 private:
  std::unique_ptr<char[]> data_;
};

}  // namespace

Lender::~Lender() {
  absl::MutexLock lock(mu_, absl::Condition(+[](int64_t* loans) { return *loans == 0; }, &loans_));
}

absl::Cord Lender::Lend(std::string_view bytes) {
  {
    absl::MutexLock lock(mu_);
    ++loans_;
  }
  return absl::MakeCordFromExternal(bytes, [this] {
    absl::MutexLock lock(mu_);
    --loans_;
  });
}

PackedRows::PackedRows(const TensorView& view)
    : PackedRows(view, RowSelection::All(CountRows(view))) {}

PackedRows::PackedRows(const TensorView& view, RowSelection rows)
    : data_(static_cast<char*>(const_cast<void*>(view.data))),
      row_bytes_(view.shape.back() * SizeOf(view.dtype)),
      stride_bytes_(std::max(view.row_stride * SizeOf(view.dtype), row_bytes_)),
      rows_(std::move(rows)),
      storage_(view.storage) {}

void PackedRows::ForEachSpan(int64_t offset, int64_t size,
                             absl::FunctionRef<void(std::span<char>)> visit) const {
  if (size == 0) return;
  const auto runs = rows_.runs();
  auto run =
      std::ranges::upper_bound(runs, offset / row_bytes_, {}, &RowSelection::Run::packed) - 1;
  for (const int64_t end = offset + size; offset < end;) {
    const int64_t packed = offset / row_bytes_;
    if (packed == run->packed + run->rows) ++run;
    const int64_t row = run->begin + packed - run->packed;
    const int64_t dense_until = stride_bytes_ == row_bytes_ ? run->packed + run->rows : packed + 1;
    const int64_t length = std::min(dense_until * row_bytes_, end) - offset;
    visit({data_ + row * stride_bytes_ + offset % row_bytes_, static_cast<size_t>(length)});
    offset += length;
  }
}

std::span<const char> PackedRows::Cover(int64_t offset, int64_t size) const {
  const char* ends[2] = {};
  ForEachSpan(offset, 1, [&](std::span<char> first) { ends[0] = first.data(); });
  ForEachSpan(offset + size - 1, 1, [&](std::span<char> last) { ends[1] = last.data() + 1; });
  return {ends[0], ends[1]};
}

absl::Status PackedRows::Await(int64_t offset, int64_t size) const {
  return storage_ == nullptr || size == 0 ? absl::OkStatus() : storage_->Await(Cover(offset, size));
}

absl::Status PackedRows::AwaitFirst() const { return Await(0, std::min(row_bytes_, bytes())); }
absl::Status PackedRows::AwaitAll() const { return Await(0, bytes()); }

absl::StatusOr<absl::Cord> PackedRows::Read(int64_t offset, int64_t size, Lender& lender) const {
  ABSL_RETURN_IF_ERROR(Await(offset, size));
  absl::Cord data;
  ForEachSpan(offset, size, [&](std::span<char> span) {
    const std::string_view bytes(span.data(), span.size());
    if (bytes.size() < kMinLoanBytes) {
      data.Append(bytes);
    } else if (storage_ != nullptr) {
      data.Append(absl::MakeCordFromExternal(bytes, [held = storage_] {}));
    } else {
      data.Append(lender.Lend(bytes));
    }
  });
  return data;
}

absl::Status PackedRows::Write(int64_t offset, const absl::Cord& data) const {
  const auto size = static_cast<int64_t>(data.size());
  if (offset < 0 || offset > bytes() - size) {
    return absl::InternalError(absl::StrFormat(
        "the server sent %d bytes at offset %d of a %d-byte tensor", size, offset, bytes()));
  }
  absl::Cord::CharIterator source = data.char_begin();
  ForEachSpan(offset, size, [&](std::span<char> target) {
    while (!target.empty()) {
      const std::string_view chunk = absl::Cord::ChunkRemaining(source).substr(0, target.size());
      std::memcpy(target.data(), chunk.data(), chunk.size());
      target = target.subspan(chunk.size());
      absl::Cord::Advance(&source, chunk.size());
    }
  });
  if (rows_.all_rows() * row_bytes_ == 0 || (size == 0 && bytes() > 0)) return absl::OkStatus();

  // The rows before a run are the business of whoever writes its first byte, and those after the
  // last run of whoever writes the last. So the writes, with their zeros, tile the tensor.
  std::span<const char> cover = size == 0 ? std::span(data_, 0) : Cover(offset, size);
  const auto zero = [&](int64_t begin, int64_t end) {
    if (begin == end) return;
    for (int64_t row = begin; row < end; ++row) {
      std::memset(data_ + row * stride_bytes_, 0, row_bytes_);
    }
    cover = {std::min<const char*>(cover.data(), data_ + begin * stride_bytes_),
             std::max<const char*>(cover.data() + cover.size(),
                                   data_ + (end - 1) * stride_bytes_ + row_bytes_)};
  };
  const auto runs = rows_.runs();
  const auto end_before = [&](auto run) {
    return run == runs.begin() ? 0 : run[-1].begin + run[-1].rows;
  };
  const auto first_byte = [&](const RowSelection::Run& run) { return run.packed * row_bytes_; };
  for (auto run = std::ranges::lower_bound(runs, offset, {}, first_byte);
       run != runs.end() && first_byte(*run) < offset + size; ++run) {
    zero(end_before(run), run->begin);
  }
  if (offset + size == bytes()) zero(end_before(runs.end()), rows_.all_rows());
  return storage_ == nullptr ? absl::OkStatus() : storage_->Written(cover);
}

absl::StatusOr<PackedRows> PackedRows::Snapshot() const {
  if (IsSnapshot()) return *this;
  ABSL_RETURN_IF_ERROR(AwaitAll());
  const auto copy = std::make_shared<Copy>(bytes());
  // Faulting the new pages in takes longer than filling them, and threads share that.
  const auto fill = [&](int64_t begin, int64_t end) {
    char* next = copy->data() + begin;
    ForEachSpan(begin, end - begin,
                [&](std::span<char> span) { next = std::ranges::copy(span, next).out; });
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(ForEachRange(bytes(), ThreadsFor(bytes()), fill));
  PackedRows dense = *this;
  dense.data_ = copy->data();
  dense.stride_bytes_ = row_bytes_;
  dense.rows_ = RowSelection::All(rows_.size());
  dense.storage_ = copy;
  return dense;
}

absl::Status Filling::Add(const absl::Cord& data) {
  const int64_t offset = std::exchange(next_, next_ + static_cast<int64_t>(data.size()));
  return next_ > end_ ? CheckComplete() : target_.Write(offset, data);
}

absl::Status Filling::CheckComplete() const {
  if (next_ == end_) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "the server has %s bytes than the view has room for", next_ < end_ ? "fewer" : "more"));
}

}  // namespace lossd::client::internal

#include "lossd/client/internal/packed_rows.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_format.h"
#include "lossd/client/internal/views.h"

namespace lossd::client::internal {
namespace {

// gRPC copies shorter stretches than this anyway.
constexpr size_t kMinLoanBytes = 512;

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
      rows_(std::move(rows)) {}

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

absl::Cord PackedRows::Read(int64_t offset, int64_t size, Lender& lender) const {
  absl::Cord data;
  ForEachSpan(offset, size, [&](std::span<char> span) {
    const std::string_view bytes(span.data(), span.size());
    if (bytes.size() < kMinLoanBytes) {
      data.Append(bytes);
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
  return absl::OkStatus();
}

void PackedRows::ZeroOtherRows() const {
  int64_t row = 0;
  const auto zero_until = [&](int64_t end) {
    for (; row < end && row_bytes_ > 0; ++row) {
      std::memset(data_ + row * stride_bytes_, 0, row_bytes_);
    }
  };
  for (const RowSelection::Run& run : rows_.runs()) {
    zero_until(run.begin);
    row = run.begin + run.rows;
  }
  zero_until(rows_.all_rows());
}

}  // namespace lossd::client::internal

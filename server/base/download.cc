#include "lossd/server/base/download.h"

#include <algorithm>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "lossd/kernels/cpu/convert.h"

namespace lossd::server {

Download::Piece Download::Take(int64_t wire_bytes) {
  const int64_t count = std::min(ready_ - taken_, wire_bytes / SizeOf(wire_dtype_));
  const int64_t first = std::exchange(taken_, taken_ + count);
  return {.source = {source_.Rows(first, count).data, source_.dtype, 1, count},
          .wire_dtype = wire_dtype_,
          .wire_offset = first * SizeOf(wire_dtype_)};
}

absl::StatusOr<absl::Cord> Download::Piece::Read(kernels::Backend& backend) const {
  ABSL_ASSIGN_OR_RETURN(absl::Cord stored, backend.Read(source.data, source.bytes()));
  if (source.dtype == wire_dtype) return stored;

  const size_t bytes = source.cols * SizeOf(wire_dtype);
  auto rounded = std::make_unique_for_overwrite<char[]>(bytes);
  kernels::FromFloat(stored.Flatten().data(), source.cols, wire_dtype, rounded.get());
  const std::string_view view(rounded.get(), bytes);
  return absl::MakeCordFromExternal(view, [rounded = std::move(rounded)] {});
}

}  // namespace lossd::server

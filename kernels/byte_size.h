#ifndef LOSSD_KERNELS_BYTE_SIZE_H_
#define LOSSD_KERNELS_BYTE_SIZE_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace lossd::kernels {

// An amount of memory, written as "512MiB" or "1.5GiB". "auto" is 0.
struct ByteSize {
  int64_t bytes = 0;
};

inline bool AbslParseFlag(std::string_view text, ByteSize* size, std::string* error) {
  if (text == "auto") {
    size->bytes = 0;
    return true;
  }
  double unit = 1;
  double scale = 1;
  for (const std::string_view suffix : {"KiB", "MiB", "GiB", "TiB"}) {
    scale *= 1024;
    if (unit == 1 && absl::ConsumeSuffix(&text, suffix)) unit = scale;
  }
  double count = 0;
  if (absl::SimpleAtod(text, &count) && count * unit >= 1 && count * unit <= 1e18) {
    size->bytes = static_cast<int64_t>(count * unit);
    return true;
  }
  *error = "give auto, or a size above 0 in bytes, KiB, MiB, GiB or TiB, such as 5GiB";
  return false;
}

inline std::string AbslUnparseFlag(ByteSize size) {
  return size.bytes == 0 ? "auto" : absl::StrCat(size.bytes);
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_BYTE_SIZE_H_

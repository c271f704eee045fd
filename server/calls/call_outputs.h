#ifndef LOSSD_SERVER_CALLS_CALL_OUTPUTS_H_
#define LOSSD_SERVER_CALLS_CALL_OUTPUTS_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "lossd/server/base/download.h"

namespace lossd::server {

// In the order in which they are sent, when several are ready.
enum class Gradient : uint8_t { kInput, kBias, kWeight };

// The gradients that a call sends back. One that is not wanted stays empty. Not thread-safe.
class CallOutputs {
 public:
  struct Piece {
    Gradient gradient;
    Download::Piece bytes;
  };

  Download& operator[](Gradient gradient) { return downloads_[static_cast<int>(gradient)]; }

  // Nothing if none is ready.
  std::optional<Piece> Take(int64_t wire_bytes) {
    const auto ready = std::ranges::find_if(downloads_, &Download::has_piece);
    if (ready == downloads_.end()) return std::nullopt;
    return Piece{static_cast<Gradient>(ready - downloads_.begin()), ready->Take(wire_bytes)};
  }

  bool all_taken() const { return std::ranges::all_of(downloads_, &Download::all_taken); }

 private:
  std::array<Download, 3> downloads_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_CALL_OUTPUTS_H_

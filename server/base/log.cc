#include "lossd/server/base/log.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/log_entry.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/str_format.h"

namespace lossd::server {
namespace {

// Controls, Unicode's line and paragraph separators, and its marks of direction.
constexpr std::pair<uint32_t, uint32_t> kEscaped[] = {
    {0, 0x1F}, {0x7F, 0x9F}, {0x61C, 0x61C}, {0x200E, 0x200F}, {0x2028, 0x202E}, {0x2066, 0x2069}};

struct Character {
  uint32_t code;
  size_t bytes;
};

// Nothing if the text does not start with UTF-8.
std::optional<Character> FirstCharacter(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t bytes = std::countl_one(lead);
  if (bytes == 0) return Character{lead, 1};
  if (bytes == 1 || bytes > std::min<size_t>(4, text.size())) return std::nullopt;
  uint32_t code = lead & (0x7F >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xC0) != 0x80) return std::nullopt;
    code = code << 6 | (next & 0x3F);
  }
  constexpr uint32_t kLeast[] = {0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (code < kLeast[bytes - 2] || code > 0x10FFFF || surrogate) return std::nullopt;
  return Character{code, bytes};
}

class StandardError final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    if (entry.log_severity() == absl::LogSeverity::kFatal) return;  // Abseil writes those.
    std::fputs((OneLine(entry.text_message_with_prefix()) + '\n').c_str(), stderr);
  }
};

}  // namespace

std::string OneLine(std::string_view text) {
  std::string line;
  while (!text.empty()) {
    const std::optional<Character> first = FirstCharacter(text);
    const auto holds = [&](const auto& range) {
      return first->code >= range.first && first->code <= range.second;
    };
    if (first && std::ranges::none_of(kEscaped, holds)) {
      line += text.substr(0, first->bytes);
    } else if (first && first->bytes > 1) {
      absl::StrAppendFormat(&line, "\\u%04x", first->code);
    } else {
      absl::StrAppendFormat(&line, "\\x%02x", static_cast<uint8_t>(text[0]));
    }
    text.remove_prefix(first ? first->bytes : 1);
  }
  return line;
}

void LogToStandardError() {
  static absl::NoDestructor<StandardError> sink;
  absl::AddLogSink(sink.get());
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
}

}  // namespace lossd::server

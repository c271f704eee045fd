#include "lossd/client/internal/fingerprint.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <thread>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lossd/client/internal/parallel.h"
#include "lossd/client/teacher.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace lossd::client::internal {
namespace {

constexpr int64_t kBlockBytes = 16 << 20;
constexpr int64_t kMaxThreads = 16;

std::string ToBytes(XXH128_hash_t hash) {
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, hash);
  return {reinterpret_cast<const char*>(canonical.digest), sizeof(canonical.digest)};
}

std::string HashBlock(const PackedRows& tensor, int64_t offset) {
  XXH3_state_t state = {};
  XXH3_128bits_reset(&state);
  tensor.ForEachSpan(
      offset, std::min(kBlockBytes, tensor.bytes() - offset),
      [&](std::span<char> span) { XXH3_128bits_update(&state, span.data(), span.size()); });
  return ToBytes(XXH3_128bits_digest(&state));
}

void AppendBlockHashes(const PackedRows& tensor, std::string& hashes) {
  std::vector<std::string> blocks((tensor.bytes() + kBlockBytes - 1) / kBlockBytes);
  const int64_t threads =
      std::min({std::ssize(blocks), kMaxThreads, int64_t{std::thread::hardware_concurrency()}});
  const auto hash = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) blocks[i] = HashBlock(tensor, i * kBlockBytes);
    return absl::OkStatus();
  };
  ForEachRange(std::ssize(blocks), std::max(static_cast<int>(threads), 1), hash).IgnoreError();
  for (const std::string& block : blocks) hashes += block;
}

}  // namespace

std::string Fingerprint(const v1::PutHeadHeader& header, const PackedRows& weight,
                        const PackedRows& bias) {
  v1::HeadSpec options = header.spec();
  options.clear_ref();
  std::string summary = options.SerializeAsString();
  AppendBlockHashes(weight, summary);
  AppendBlockHashes(bias, summary);
  absl::StrAppend(&summary, header.norm_weight(), header.norm_bias());
  return ToBytes(XXH3_128bits(summary.data(), summary.size()));
}

}  // namespace lossd::client::internal

namespace lossd::client {

std::string TokenizerFingerprint(std::vector<std::pair<std::string, int64_t>> vocab) {
  std::ranges::sort(vocab, {},
                    [](const auto& entry) { return std::tie(entry.second, entry.first); });
  std::string text;
  for (const auto& [token, id] : vocab) absl::StrAppend(&text, id, ":", token.size(), ":", token);
  return internal::ToBytes(XXH3_128bits(text.data(), text.size()));
}

}  // namespace lossd::client

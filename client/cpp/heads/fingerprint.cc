#include "lossd/client/heads/fingerprint.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "lossd/client/teacher.h"
#include "lossd/client/transport/parallel.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace lossd::client::internal {
namespace {

using kernels::Digest;
using kernels::kDigestBlockBytes;
using kernels::kDigestBlockWords;

constexpr auto kKeys = [] {
  std::array<std::array<uint32_t, kDigestBlockWords>, 2> keys = {};
  for (int i = 0; i < 2 * kDigestBlockWords; ++i)
    keys[i % 2][i / 2] = kernels::DigestKey(i % 2, i / 2);
  return keys;
}();

std::string ToBytes(XXH128_hash_t hash) {
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, hash);
  return {reinterpret_cast<const char*>(canonical.digest), sizeof(canonical.digest)};
}

Digest HashBlock(const PackedRows& tensor, int64_t block) {
  const int64_t offset = block * kDigestBlockBytes;
  std::array<uint32_t, kDigestBlockWords> words;
  char* const start = reinterpret_cast<char*>(words.data());
  char* next = start;
  tensor.ForEachSpan(offset, std::min<int64_t>(kDigestBlockBytes, tensor.bytes() - offset),
                     [&](std::span<char> span) { next = std::ranges::copy(span, next).out; });
  std::fill(next, start + kDigestBlockBytes, 0);
  Digest sums;
  for (int i = 0; i < kDigestBlockWords; i += 2) {
    sums.first += kernels::DigestTerm(words[i], kKeys[0][i], words[i + 1], kKeys[0][i + 1]);
    sums.second += kernels::DigestTerm(words[i], kKeys[1][i], words[i + 1], kKeys[1][i + 1]);
  }
  return kernels::DigestOfBlock(sums, block);
}

}  // namespace

absl::StatusOr<Digest> DigestOf(const PackedRows& tensor) {
  ABSL_RETURN_IF_ERROR(tensor.AwaitAll());
  absl::Mutex mu;
  Digest whole;
  const auto hash = [&](int64_t begin, int64_t end) {
    Digest part;
    for (int64_t block = begin; block < end; ++block) part += HashBlock(tensor, block);
    absl::MutexLock lock(mu);
    whole += part;
    return absl::OkStatus();
  };
  const int64_t blocks = (tensor.bytes() + kDigestBlockBytes - 1) / kDigestBlockBytes;
  ABSL_RETURN_IF_ERROR(ForEachRange(blocks, ThreadsFor(tensor.bytes()), hash));
  return whole;
}

std::string Checksum(std::string_view bytes) {
  return ToBytes(XXH3_128bits(bytes.data(), bytes.size()));
}

std::string Fingerprint(const v1::PutHeadHeader& header, const Digest& weight,
                        std::string_view bias) {
  v1::HeadSpec options = header.spec();
  options.clear_ref();
  std::string summary =
      absl::StrCat(options.SerializeAsString(), weight.first, " ", weight.second, " ", bias);
  absl::StrAppend(&summary, header.norm_weight(), header.norm_bias(), header.base().version());
  return ToBytes(XXH3_128bits(summary.data(), summary.size()));
}

}  // namespace lossd::client::internal

namespace lossd::client {

std::string TokenizerFingerprint(std::vector<std::pair<std::string, int64_t>> vocab) {
  std::ranges::sort(vocab, {},
                    [](const auto& entry) { return std::tie(entry.second, entry.first); });
  std::string text;
  for (const auto& [token, id] : vocab) absl::StrAppend(&text, id, ":", token.size(), ":", token);
  return internal::Checksum(text);
}

}  // namespace lossd::client

// A hash of a tensor's bytes that a CPU and a GPU both form at the speed of their memory, so that a
// weight has one version wherever it lies.
//
// The bytes are cut into blocks, and the last is filled up with zeros. A block has two sums, each
// the NH hash of UMAC over its 32-bit words, which misses a change with probability 2^-32. The
// blocks' parts then add up, in any order. It is no defence against a weight that was made to
// collide.

#ifndef LOSSD_KERNELS_API_DIGEST_H_
#define LOSSD_KERNELS_API_DIGEST_H_

#include <cstdint>

namespace lossd::kernels {

struct Digest {
  uint64_t first = 0;
  uint64_t second = 0;

  bool operator==(const Digest&) const = default;

  constexpr Digest& operator+=(const Digest& other) {
    first += other.first;
    second += other.second;
    return *this;
  }
};

inline constexpr int kDigestBlockBytes = 4096;
inline constexpr int kDigestBlockWords = kDigestBlockBytes / 4;

// SplitMix64's output function, which is one to one.
constexpr uint64_t Scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// For that word of a block, in the first sum or the second.
constexpr uint32_t DigestKey(int sum, int word) {
  return static_cast<uint32_t>(Scramble(1 + uint64_t{2} * word + sum));
}

// What two neighbouring words add to one of their block's sums.
constexpr uint64_t DigestTerm(uint32_t even, uint32_t even_key, uint32_t odd, uint32_t odd_key) {
  return uint64_t{even + even_key} * uint32_t{odd + odd_key};
}

// What a block with these sums adds to the digest.
constexpr Digest DigestOfBlock(const Digest& sums, int64_t block) {
  const uint64_t first = Scramble(sums.first + Scramble(block + 1));
  const uint64_t second = Scramble(sums.second + first);
  return {Scramble(first + second), second};
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_API_DIGEST_H_

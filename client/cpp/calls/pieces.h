// Which bytes of a call's inputs go over which stream, and in what order.

#ifndef LOSSD_CLIENT_CALLS_PIECES_H_
#define LOSSD_CLIENT_CALLS_PIECES_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "lossd/client/calls/call.h"
#include "lossd/client/tensors/packed_rows.h"
#include "lossd/v1/compute.pb.h"

namespace lossd::client::internal {

struct Piece {
  v1::Input input = v1::INPUT_UNSPECIFIED;
  int64_t offset = 0;
  int64_t size = 0;
};

// The bytes of all tensors that a call sends and receives.
inline int64_t TrafficBytes(const Call& call) {
  int64_t bytes = 0;
  for (const auto& [input, tensor] : call.inputs) bytes += tensor.bytes();
  for (const auto& [output, tensor] : call.outputs) bytes += tensor.bytes();
  return bytes;
}

// Each stream's pieces. The server starts once it has the small inputs, and then follows the hidden
// states row by row. So the small inputs lead on stream 0, and the hidden states of student and
// teacher are dealt round the streams together, early rows first.
inline std::vector<std::vector<Piece>> DealPieces(const Call& call, int streams) {
  std::vector<std::vector<Piece>> shares(streams);
  std::vector<Piece> hidden;
  for (const auto& [input, tensor] : call.inputs) {
    const bool is_hidden = input == v1::INPUT_HIDDEN || input == v1::INPUT_TEACHER_HIDDEN;
    for (int64_t offset = 0; offset < tensor.bytes(); offset += kPieceBytes) {
      const Piece piece = {input, offset, std::min(kPieceBytes, tensor.bytes() - offset)};
      (is_hidden ? hidden : shares[0]).push_back(piece);
    }
  }
  std::ranges::stable_sort(hidden, {}, [&](const Piece& piece) {
    return static_cast<double>(piece.offset) /
           static_cast<double>(call.inputs.at(piece.input).bytes());
  });
  for (size_t i = 0; i < hidden.size(); ++i) shares[i % streams].push_back(hidden[i]);
  return shares;
}

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_CALLS_PIECES_H_

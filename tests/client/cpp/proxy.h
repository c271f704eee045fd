#ifndef LOSSD_TESTS_CLIENT_CPP_PROXY_H_
#define LOSSD_TESTS_CLIENT_CPP_PROXY_H_

#include <cstdint>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace lossd::client {

// Relays TCP between a client and the test's own server, counts the bytes, and breaks the
// connections at a chosen byte. Thread-safe.
class Proxy {
 public:
  enum Direction { kUp, kDown };

  // `server_address` is 127.0.0.1:PORT.
  explicit Proxy(const std::string& server_address);
  ~Proxy();

  const std::string& address() const { return address_; }

  // Breaks every open connection, once, in place of relaying the `bytes`th byte from now.
  void CutAfter(Direction direction, int64_t bytes);
  void CutNow();

  int cuts() const;

  // The bytes that each connection so far has carried, and their sum.
  std::vector<int64_t> BytesByConnection(Direction direction) const;
  int64_t Bytes(Direction direction) const;

 private:
  struct Connection {
    int sockets[2] = {};  // By the direction of the bytes that are read from each.
    int64_t bytes[2] = {};
    int relays = 2;  // The last to end closes the sockets.
  };

  void Accept();
  void Relay(size_t index, Connection connection, Direction direction);
  void CutLocked();

  const int server_port_;
  const int listener_;
  std::string address_;

  mutable std::mutex mu_;
  std::vector<Connection> connections_;
  int64_t bytes_until_cut_[2] = {};  // 0 if no cut is planned.
  int cuts_ = 0;

  std::vector<std::jthread> relays_;  // The acceptor's, until that has ended.
  std::jthread acceptor_;
};

}  // namespace lossd::client

#endif  // LOSSD_TESTS_CLIENT_CPP_PROXY_H_

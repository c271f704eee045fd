#include "lossd/tests/client/cpp/proxy.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <numeric>

#include "absl/log/check.h"

namespace lossd::client {
namespace {

sockaddr_in Loopback(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int NewSocket() { return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); }

}  // namespace

Proxy::Proxy(const std::string& server_address)
    : server_port_(std::stoi(server_address.substr(server_address.rfind(':') + 1))),
      listener_(NewSocket()) {
  sockaddr_in own = Loopback(0);
  socklen_t size = sizeof(own);
  PCHECK(bind(listener_, reinterpret_cast<sockaddr*>(&own), size) == 0);
  PCHECK(listen(listener_, SOMAXCONN) == 0);
  PCHECK(getsockname(listener_, reinterpret_cast<sockaddr*>(&own), &size) == 0);
  address_ = "127.0.0.1:" + std::to_string(ntohs(own.sin_port));
  acceptor_ = std::jthread([this] { Accept(); });
}

Proxy::~Proxy() {
  shutdown(listener_, SHUT_RDWR);
  acceptor_.join();
  CutNow();
  relays_.clear();
  close(listener_);
}

void Proxy::Accept() {
  for (int client = 0; (client = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
    const Connection connection = {.sockets = {client, NewSocket()}};
    const sockaddr_in server = Loopback(server_port_);
    PCHECK(connect(connection.sockets[kDown], reinterpret_cast<const sockaddr*>(&server),
                   sizeof(server)) == 0);
    const std::lock_guard lock(mu_);
    for (const Direction direction : {kUp, kDown}) {
      const int on = 1;
      setsockopt(connection.sockets[direction], IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
      relays_.emplace_back(&Proxy::Relay, this, connections_.size(), connection, direction);
    }
    connections_.push_back(connection);
  }
}

void Proxy::Relay(size_t index, Connection connection, Direction direction) {
  const int from = connection.sockets[direction];
  const int to = connection.sockets[1 - direction];
  std::vector<char> buffer(1 << 16);
  for (ssize_t size = 0; (size = recv(from, buffer.data(), buffer.size(), 0)) > 0;) {
    {
      const std::lock_guard lock(mu_);
      int64_t& left = bytes_until_cut_[direction];
      if (left > 0) {
        left -= size;
        if (left <= 0) CutLocked();
      }
      connections_[index].bytes[direction] += size;
    }
    if (send(to, buffer.data(), size, MSG_NOSIGNAL) != size) break;
  }
  const std::lock_guard lock(mu_);
  const bool is_last = --connections_[index].relays == 0;
  for (const int socket : connection.sockets) is_last ? close(socket) : shutdown(socket, SHUT_RDWR);
}

void Proxy::CutAfter(Direction direction, int64_t bytes) {
  const std::lock_guard lock(mu_);
  bytes_until_cut_[direction] = bytes;
}

void Proxy::CutNow() {
  const std::lock_guard lock(mu_);
  CutLocked();
}

void Proxy::CutLocked() {
  ++cuts_;
  for (const Connection& connection : connections_) {
    if (connection.relays == 0) continue;
    for (const int socket : connection.sockets) shutdown(socket, SHUT_RDWR);
  }
}

int Proxy::cuts() const {
  const std::lock_guard lock(mu_);
  return cuts_;
}

std::vector<int64_t> Proxy::BytesByConnection(Direction direction) const {
  const std::lock_guard lock(mu_);
  std::vector<int64_t> bytes(connections_.size());
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = connections_[i].bytes[direction];
  return bytes;
}

int64_t Proxy::Bytes(Direction direction) const {
  const std::vector<int64_t> bytes = BytesByConnection(direction);
  return std::accumulate(bytes.begin(), bytes.end(), int64_t{0});
}

}  // namespace lossd::client

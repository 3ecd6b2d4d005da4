#include "tests/simulator/libraries/sockets.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <deque>
#include <map>

#include "tests/simulator/gpu/machine.h"

namespace conclave::simulator {
namespace {

constexpr int poll_milliseconds = 10;
constexpr size_t header_bytes = 64;

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// The name is in the abstract namespace, so nothing is left on disk.
int with_address(auto call, int socket, const std::string& name, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX};
  concat(name, "-", rank).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

std::string header_of(const Message& message) {
  std::string header = concat(message.label, " of ", plural(std::ssize(message.data), "byte"));
  header.resize(header_bytes);
  return header;
}

// The progress of sending or receiving one header and its message on a socket.
struct Transfer {
  const Message* message;
  std::string header;
  size_t done = 0;

  [[nodiscard]] std::span<char> rest() {
    return done < header_bytes ? std::span(header).subspan(done)
                               : message->data.subspan(done - header_bytes);
  }
};

}  // namespace

Sockets::~Sockets() {
  for (const int socket : sockets_) close(socket);
}

bool Sockets::connect(const std::string& name, int rank, int ranks) {
  rank_ = rank;
  sockets_.assign(ranks + 1, -1);
  int own[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, own) != 0) return false;
  sockets_[rank] = own[0];
  sockets_[ranks] = own[1];
  pollfd listener{new_socket(), POLLIN};
  bool is_well =
      with_address(bind, listener.fd, name, rank) == 0 && listen(listener.fd, ranks) == 0;
  for (int peer = 0; peer < rank && is_well; ++peer) {
    sockets_[peer] = new_socket();
    while (!stop_ && with_address(::connect, sockets_[peer], name, peer) != 0) usleep(1000);
    is_well = send(sockets_[peer], &rank, sizeof rank, MSG_NOSIGNAL) > 0;
  }
  for (int missing = ranks - rank - 1; missing > 0 && is_well && !stop_;) {
    if (poll(&listener, 1, poll_milliseconds) <= 0) continue;
    const int accepted = accept4(listener.fd, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = 0;
    is_well = recv(accepted, &peer, sizeof peer, MSG_WAITALL) > 0;
    if (is_well) sockets_.at(peer) = accepted;
    --missing;
  }
  close(listener.fd);
  return is_well && !stop_;
}

bool Sockets::exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) {
  std::map<std::pair<int, short>, std::deque<Transfer>> queues;  // by socket and direction
  for (const Message& message : sends) {
    queues[{sockets_[message.peer], POLLOUT}].push_back({&message, header_of(message)});
  }
  for (const Message& message : receives) {
    const int socket = message.peer == rank_ ? sockets_.back() : sockets_[message.peer];
    queues[{socket, POLLIN}].push_back({&message, std::string(header_bytes, '\0')});
  }
  while (!queues.empty() && !stop_) {
    std::vector<pollfd> waits;
    waits.reserve(queues.size());
    for (const auto& [key, queue] : queues) waits.push_back({key.first, key.second});
    poll(waits.data(), waits.size(), poll_milliseconds);
    for (const auto& [socket, direction, happened] : waits) {
      if (happened == 0) continue;
      std::deque<Transfer>& queue = queues[{socket, direction}];
      Transfer& next = queue.front();
      const std::span<char> rest = next.rest();
      const ssize_t moved =
          direction == POLLOUT ? send(socket, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
                               : recv(socket, rest.data(), rest.size(), MSG_DONTWAIT);
      if (moved < 0 && (errno == EAGAIN || errno == EINTR)) continue;
      if (moved <= 0) return false;
      next.done += moved;
      if (next.done == header_bytes && next.header != header_of(*next.message)) {
        violation("the ranks differ in the order or size of their collectives: rank ", rank_,
                  " is at ", header_of(*next.message).c_str(), ", but rank ", next.message->peer,
                  " at ", next.header.c_str());
      }
      if (next.rest().empty()) queue.pop_front();
      if (queue.empty()) queues.erase({socket, direction});
    }
  }
  return !stop_;
}

}  // namespace conclave::simulator

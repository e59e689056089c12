// The TCP stores of a command. The supervisor serves each one on loopback, whatever address and
// port the program gives it. So no made-up name is looked up, and two simulations never collide.
#pragma once

#include <map>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "lockstep/framework/host/internal/network.h"

namespace lockstep::test::guests {

class Stores {
 public:
  /// Returns the real port. `server` is the process that the program has to serve it, or 0.
  int open(int node, int port, pid_t server) {
    // The program asked for any port, and has passed on the one that it got.
    if (port != 0 && stores_.contains({kAnyNode, port})) return port;
    Served& served = stores_[{node, port}];
    if (!served.store)
      served.store = lockstep::internal::serve_on_loopback(std::chrono::minutes(1));
    if (served.server == 0) served.server = server;
    const int real = served.store->getPort();
    if (port == 0) stores_[{kAnyNode, real}] = stores_.extract({node, port}).mapped();
    return real;
  }

  /// A store ends with its server, as a real one does.
  void close_those_of(pid_t server) {
    std::erase_if(stores_, [&](const auto& each) { return each.second.server == server; });
  }

 private:
  static constexpr int kAnyNode = -1;

  struct Served {
    c10::intrusive_ptr<c10d::TCPStore> store;
    pid_t server = 0;
  };

  std::map<std::pair<int, int>, Served> stores_;  ///< By node and port.
};

}  // namespace lockstep::test::guests

// A real port for a test's own server.
#pragma once

namespace lockstep::test {

/// A TCP port on loopback on which nothing listens at this moment, in any mode. A rank's
/// Host::free_port, in contrast, belongs to the made-up cluster.
int free_port();

}  // namespace lockstep::test

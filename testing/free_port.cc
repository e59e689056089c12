#include "lockstep/testing/free_port.h"

#include "lockstep/framework/host/internal/network.h"

namespace lockstep::test {

int free_port() { return lockstep::internal::free_port(); }

}  // namespace lockstep::test

// A rank's call from when the judge is told of it until its values are there. Each mode has its
// own.
#pragma once

#include <chrono>
#include <exception>
#include <memory>

#include "lockstep/mocks/gpu/internal/order.h"
#include "lockstep/mocks/report/internal/call_summary.h"

namespace lockstep::test::internal {

/// How a host waits for a call.
struct Waiting {
  std::chrono::milliseconds timeout{};  ///< Zero leaves the call's own.
  bool only_to_connect = false;         ///< Until its communicator exists.
  bool notices_death = false;           ///< It throws once a partner has died.
};

class PostedCall : public gpu_internal::Deferred {
 public:
  PostedCall(const CallSummary& call, Rules rules) : summary_(call), rules_(rules) {}

  /// Holds the host, and throws what went wrong with the call.
  virtual void wait(const Waiting& how) = 0;
  virtual std::exception_ptr error() const = 0;
  /// Of a recv that is done.
  virtual int source() const = 0;

  void hold() final { wait({.notices_death = rules_ == Rules::kGloo}); }
  std::string describe() const final {
    const std::string site = describe_site(summary_);
    return std::string(to_string(summary_.operation)) + (site.empty() ? "" : " at " + site);
  }

 private:
  CallSummary summary_;
  Rules rules_;
};

using PostedCalls = c10::SmallVector<std::shared_ptr<PostedCall>, 1>;

}  // namespace lockstep::test::internal

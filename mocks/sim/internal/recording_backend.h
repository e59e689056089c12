// What the backends of all modes do with a call before it meets its partners: hold it to the rules,
// and note it in the process's record.
#pragma once

#include <chrono>
#include <optional>

#include "lockstep/mocks/sim/internal/group.h"

namespace lockstep::test::internal {

class RecordingBackend : public CallBackend {
 public:
  RecordingBackend(int id, Rules rules, int rank, int size, std::chrono::milliseconds timeout)
      : CallBackend(rank, size), id_(id), rules_(rules), timeout_(timeout) {}

  const std::string getBackendName() const override {
    return rules_ == Rules::kNccl ? "nccl" : "gloo";
  }
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }

  int id() const { return id_; }
  Rules rules() const { return rules_; }
  std::chrono::milliseconds timeout() const { return timeout_; }

 protected:
  /// Sets the request's summary and GPU. Throws for a call that the real backend would refuse.
  void describe(const Call& call, Process& process, Request& request);
  std::chrono::milliseconds timeout_of(const Call& call) const {
    return call.timeout == c10d::kUnsetTimeout ? timeout_ : call.timeout;
  }

 private:
  /// The device on which a call runs. For a barrier, NCCL may have to guess.
  at::Device device_of(const Call& call, const Process& process) const;

  const int id_;
  const Rules rules_;
  std::chrono::milliseconds timeout_;
  std::optional<at::Device> last_gpu_;
};

}  // namespace lockstep::test::internal

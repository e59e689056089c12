#include "lockstep/mocks/process/internal/gated_backend.h"

#include <ATen/ThreadLocalState.h>

#include "lockstep/mocks/process/internal/real_call.h"

namespace lockstep::test::internal {
namespace {

using Tensors = CallBackend::Tensors;
using Timeout = std::optional<std::chrono::milliseconds>;

std::vector<int64_t> lengths_of(const Tensors& tensors) {
  std::vector<int64_t> lengths;
  lengths.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) lengths.push_back(tensor.numel());
  return lengths;
}

/// A call from its posting to its end. It holds no virtual GPU's memory, only CPU aliases.
struct Flight {
  void wait(Timeout timeout = std::nullopt) {
    if (!released) {
      uplink.ask([](Proxy& proxy, int64_t call, Timeout limit) { proxy.wait_for(call, limit); }, id,
                 timeout);
    }
    try {
      if (real && !error) real->wait();
    } catch (const std::exception&) {
      error = std::current_exception();
      // If a rank's death has broken the connection, this never returns: that is the cause.
      uplink.ask([](Proxy& proxy) { proxy.process().world().scheduler.sleep_for(Time(1)); });
    }
    real.reset();
    uplink.forget(id);
    if (error) std::rethrow_exception(error);
  }

  Uplink& uplink;
  int64_t id = 0;
  std::atomic<bool> released = false;  ///< Once set, the fields below are the waiter's.
  std::optional<RealCall> real;
  std::exception_ptr error;
  int source = -1;
};

class GatedWork final : public c10d::Work {
 public:
  GatedWork(int rank, std::shared_ptr<Flight> flight, Tensors outputs)
      : c10d::Work(rank), flight_(std::move(flight)), outputs_(std::move(outputs)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    flight_->wait(timeout == kNoTimeout ? Timeout() : timeout);
    return true;
  }

  bool isCompleted() override {
    if (!flight_->released) {
      flight_->uplink.ask([](Proxy& proxy, int64_t id, Time time) { proxy.poll(id, time); },
                          flight_->id, poll_interval_);
      poll_interval_ = std::min<Time>(2 * poll_interval_, std::chrono::seconds(1));
    }
    return flight_->released && (flight_->error || wait(kNoTimeout));
  }

  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override {
    return flight_->released ? flight_->error : nullptr;
  }
  int sourceRank() const override { return flight_->source; }
  Tensors result() override { return outputs_; }

  // The supervisor could not see a wait on an unfinished future.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  std::shared_ptr<Flight> flight_;
  Tensors outputs_;
  Time poll_interval_ = std::chrono::microseconds(1);
};

std::shared_ptr<Flight> post(Uplink& uplink, const std::shared_ptr<Flight>& flight, Posting posting,
                             std::function<void()> when_paired) {
  flight->id = uplink.post(
      std::move(posting),
      [flight, start = std::move(when_paired)](const std::optional<Thrown>& error, int source) {
        try {
          flight->source = source;
          if (error) error->rethrow();
          if (start) start();
        } catch (const std::exception&) {
          flight->error = std::current_exception();
        }
        flight->released = true;
      },
      [flight] { flight->wait(); });
  return flight;
}

}  // namespace

void GatedBackend::meet() {
  post(uplink_, std::make_shared<Flight>(uplink_),
       {.summary = {.group = id(), .purpose = "new_group", .step = uplink_.process().record.step},
        .timeout = timeout()},
       nullptr)
      ->wait();
}

CallBackend::WorkPtr GatedBackend::start(Call call) {
  Request request;
  describe(call, uplink_.process(), request);
  Posting posting{.summary = request.summary,
                  .file = request.summary.site.file,
                  .tag = call.tag,
                  .physical_gpu = request.physical_gpu,
                  .timeout = timeout_of(call)};
  if (call.operation == Operation::kAllToAll) {
    posting.elements_sent = lengths_of(call.inputs);
    posting.elements_expected = lengths_of(call.outputs);
  }
  const auto flight = std::make_shared<Flight>(uplink_);
  auto work = c10::make_intrusive<GatedWork>(rank_, flight, call.outputs);

  if (uplink_.mode() == RunMode::kProcess) {
    for (Tensors* side : {&call.inputs, &call.outputs}) {
      for (at::Tensor& tensor : *side) tensor = cpu_alias(tensor);
    }
  }
  const bool as_nccl = rules() == Rules::kNccl && !uses_real_nccl();
  if (uses_real_nccl()) {
    // A kernel must be queued now, in its place on the caller's stream.
    post(uplink_, flight, std::move(posting), nullptr);
    flight->real.emplace(*real_, std::move(call), as_nccl);
  } else {
    post(uplink_, flight, std::move(posting),
         [real = real_, flight, call = std::move(call), as_nccl,
          state = at::ThreadLocalState()]() mutable {
           const at::ThreadLocalStateGuard as_the_caller(state);
           if (call.operation == Operation::kRecv) call.root = flight->source;
           flight->real.emplace(*real, std::move(call), as_nccl);
         });
  }
  return work;
}

}  // namespace lockstep::test::internal

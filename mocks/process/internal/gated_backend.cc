#include "lockstep/mocks/process/internal/gated_backend.h"

#include <ATen/ThreadLocalState.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "lockstep/framework/host/internal/network.h"
#include "lockstep/mocks/process/internal/real_call.h"

namespace lockstep::test::internal {
namespace {

using Tensors = CallBackend::Tensors;

/// A call from its posting to its end. It holds no virtual GPU's memory, only CPU aliases.
struct PostedCall {
  void wait(std::chrono::milliseconds timeout = kNoTimeout) {
    if (!released) process.ask(message::Wait{id, timeout});
    try {
      if (real && !error) real->wait();
    } catch (const std::exception&) {
      error = std::current_exception();
      process.ask(message::LostConnection());
    }
    real.reset();
    process.set_unfinished(id, nullptr);
    if (error) std::rethrow_exception(error);
  }

  SupervisedProcess& process;
  int64_t id = 0;
  std::atomic<bool> released = false;  ///< Once set, the fields below are the waiter's.
  std::optional<RealCall> real;
  std::exception_ptr error;
  int source = -1;
};

class GatedWork final : public RecordedWork {
 public:
  GatedWork(int rank, std::shared_ptr<PostedCall> posted, Tensors outputs)
      : RecordedWork(rank, std::move(outputs)), posted_(std::move(posted)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    posted_->wait(timeout);
    return true;
  }
  bool isCompleted() override {
    if (!posted_->released) posted_->process.ask(message::Poll{posted_->id});
    return posted_->released && (posted_->error || wait(kNoTimeout));
  }
  std::exception_ptr exception() const override {
    return posted_->released ? posted_->error : nullptr;
  }
  int sourceRank() const override { return posted_->source; }

 private:
  std::shared_ptr<PostedCall> posted_;
};

// Answers come in the same order on every rank, so the real calls do too.
void post(const std::shared_ptr<PostedCall>& posted, const message::Post& message,
          std::function<void()> when_paired) {
  posted->id = posted->process.tell(
      message, [posted, start = std::move(when_paired)](const message::Answer& answer) {
        try {
          posted->source = unpack<int>(answer.reply);
          if (answer.error) answer.error->rethrow();
          if (start) start();
        } catch (const std::exception&) {
          posted->error = std::current_exception();
        }
        posted->released = true;
      });
  posted->process.set_unfinished(posted->id, [posted] { posted->wait(); });
}

}  // namespace

void GatedBackend::connect(const c10::intrusive_ptr<c10d::Store>& store) {
  store_ = store;
  const size_t printed = process_.record.output.size();
  real_ = lockstep::internal::make_backend(
      uses_real_nccl() ? "nccl" : "gloo",
      {.store = c10::make_intrusive<c10d::PrefixStore>(std::to_string(id()), store),
       .rank = rank_,
       .size = size_,
       .timeout = kRealTimeout,
       .loopback_only = true});
  process_.record.output.resize(printed);  // Gloo's greeting is not the program's output.
  process_.ask(message::Connected{id()});
}

RecordingBackend::Ptr GatedBackend::subgroup(const std::vector<int>& ranks, int rank, Rules rules) {
  const int group = process_.ask(message::NewGroup{id(), ranks, rank, rules});
  const int size = ranks.empty() ? size_ : static_cast<int>(ranks.size());
  // Connecting waits for the other members unseen, so they first meet where the judge sees it.
  const auto posted = std::make_shared<PostedCall>(process_);
  const CallSummary barrier{.group = group, .purpose = "new_group", .step = process_.record.step};
  post(posted, {{barrier, rank}, timeout()}, nullptr);
  posted->wait();
  auto backend = c10::make_intrusive<GatedBackend>(process_, group, rules, rank, size, timeout());
  backend->connect(store_);
  return backend;
}

CallBackend::WorkPtr GatedBackend::start(Call call) {
  message::Post posting{.timeout = timeout_of(call)};
  describe(call, process_, posting.request);
  const auto posted = std::make_shared<PostedCall>(process_);
  auto work = c10::make_intrusive<GatedWork>(rank_, posted, call.outputs);

  if (process_.mode() == RunMode::kProcess) {
    for (Tensors* side : {&call.inputs, &call.outputs}) {
      for (at::Tensor& tensor : *side) tensor = cpu_alias(tensor);
    }
  }
  const bool as_nccl = rules() == Rules::kNccl && !uses_real_nccl();
  if (uses_real_nccl()) {
    // A kernel must be queued now, in its place on the caller's stream.
    post(posted, posting, nullptr);
    posted->real.emplace(*real_, std::move(call), as_nccl);
  } else {
    post(posted, posting,
         [real = real_, posted, call = std::move(call), as_nccl,
          state = at::ThreadLocalState()]() mutable {
           const at::ThreadLocalStateGuard as_the_caller(state);
           if (call.operation == Operation::kRecv) call.root = posted->source;
           posted->real.emplace(*real, std::move(call), as_nccl);
         });
  }
  return work;
}

}  // namespace lockstep::test::internal

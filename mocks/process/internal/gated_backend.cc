#include "lockstep/mocks/process/internal/gated_backend.h"

#include <ATen/ThreadLocalState.h>

namespace lockstep::test::internal {

/// It holds no virtual GPU's memory, only CPU aliases.
class GatedCall final : public PostedCall {
 public:
  GatedCall(SupervisedProcess& process, const Request& request, Rules rules)
      : PostedCall(request.summary, rules), process_(process), request_id_(request.id) {}

  /// `when_ready` runs on the thread that reads answers. Those come in one order on all ranks.
  static void post(const std::shared_ptr<GatedCall>& call, const message::Post& message,
                   std::function<void(GatedCall&)> when_ready) {
    call->process_.tell(message, [call, start = std::move(when_ready)](const auto& answer) {
      call->source_ = unpack<int>(answer.reply);
      call->attempt(/*by_gloo=*/false, [&] {
        if (answer.error) answer.error->rethrow();
      });
      if (start && !call->error_) call->attempt(/*by_gloo=*/true, [&] { start(*call); });
      call->released_ = true;
    });
  }

  bool settled() const override { return released_ && !real && (!error_ || thrown_); }
  void wait(const Waiting& given) override {
    Waiting how = given;
    if (outlasts_deaths && how.timeout == kNoTimeout) how.notices_death = false;
    if (!released_) process_.ask(message::Wait{request_id_, how});
    if (!released_ || (how.only_to_connect && !error_)) return;
    finish();
    thrown_ = true;
    if (error_) std::rethrow_exception(error_);
  }
  void poll() override {
    if (!released_) process_.ask(message::Poll{request_id_});
    if (released_) finish();
  }
  std::exception_ptr error() const override { return released_ ? error_ : nullptr; }
  int source() const override { return source_; }

  std::optional<RealCall> real;  ///< While it is under way.
  /// NCCL's wait() does not throw when a partner dies, though here it holds the host.
  bool outlasts_deaths = false;

 private:
  void attempt(bool by_gloo, const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception&) {
      error_ = std::current_exception();
      lost_connection_ = by_gloo;
    }
  }
  void finish() {
    if (real && !error_) attempt(/*by_gloo=*/true, [&] { real->wait(); });
    real.reset();
    if (std::exchange(lost_connection_, false)) process_.ask(message::LostConnection());
  }

  SupervisedProcess& process_;
  int64_t request_id_;
  std::atomic<bool> released_ = false;  ///< Once set, the fields are the waiter's.
  std::exception_ptr error_;
  bool lost_connection_ = false;
  bool thrown_ = false;
  int source_ = -1;
};

void GatedBackend::connect(int port) {
  connect_through([&](const std::string& name) {
    return network_.connect({.backend = name,
                             .rank = rank_,
                             .world_size = size_,
                             .main_port = port,
                             .timeout = timeout()});
  });
}

void GatedBackend::connect_through(const std::function<ProcessGroupPtr(const std::string&)>& make) {
  const size_t printed = process_.record.output.size();
  real_group_ = make(uses_real_nccl() ? "nccl" : "gloo");
  real_ = real_group_->getDefaultBackend();
  process_.record.output.resize(printed);  // Gloo's greeting is not the program's output.
  as_nccl_ = std::make_shared<NcclOverGloo>(real_);
  process_.ask(message::Connected{id()});
}

RecordingBackend::Ptr GatedBackend::subgroup(const std::vector<int>& ranks, int rank, Rules rules) {
  const int group = process_.ask(message::NewGroup{id(), ranks, rank, rules});
  const int size = ranks.empty() ? size_ : static_cast<int>(ranks.size());
  // Connecting waits for the other members unseen, so they first meet where the judge sees it.
  const Request barrier{
      .summary = {.group = group, .purpose = "new_group", .step = process_.record.step},
      .rank = rank,
      .id = process_.calls_started++};
  const auto posted = std::make_shared<GatedCall>(process_, barrier, rules);
  GatedCall::post(posted, {barrier, timeout()}, nullptr);
  posted->wait({});
  auto backend =
      c10::make_intrusive<GatedBackend>(process_, network_, group, rules, rank, size, timeout());
  backend->connect_through(
      [&](const std::string& name) { return network_.subgroup(real_group_, {ranks, name}); });
  return backend;
}

PostedCalls GatedBackend::post(std::span<Described> calls, std::chrono::milliseconds timeout) {
  std::vector<std::shared_ptr<GatedCall>> posted;
  for (auto& [call, request] : calls) {
    // NCCL takes each process for a host of its own then, and so must the judge.
    if (process_.shares_gpu() && request.physical_gpu >= 0)
      request.physical_gpu = process_.setup.index;
    posted.push_back(std::make_shared<GatedCall>(process_, request, rules()));
    posted.back()->outlasts_deaths = uses_real_nccl() && !has_blocking_wait();
    GatedCall::post(posted.back(), {request, timeout},
                    uses_real_nccl() ? nullptr : on_gloo(std::move(call)));
  }
  if (uses_real_nccl()) queue_on_nccl(calls, posted);
  return {posted.begin(), posted.end()};
}

std::function<void(GatedCall&)> GatedBackend::on_gloo(Call call) const {
  return [real = real_, as_nccl = rules() == Rules::kNccl ? as_nccl_ : nullptr,
          call = std::move(call), state = at::ThreadLocalState()](GatedCall& posted) mutable {
    const at::ThreadLocalStateGuard as_the_caller(state);
    if (call.operation == Operation::kRecv) call.root = posted.source();
    // The next call on the stream may need these values, and the host need not wait in between.
    if (as_nccl) return as_nccl->run(std::move(call));
    posted.real.emplace(*real, std::move(call));
  };
}

// A kernel must be queued now, in its place on the caller's stream.
void GatedBackend::queue_on_nccl(std::span<Described> calls,
                                 std::span<const std::shared_ptr<GatedCall>> posted) {
  // Making a communicator waits for the other members unseen, so they first meet at the judge.
  if (calls.front().request.connects) posted.front()->wait({.only_to_connect = true});
  const bool together = calls.front().call.is_coalesced;
  if (together) real_->startCoalescing();
  for (size_t i = 0; i < calls.size(); ++i)
    posted[i]->real.emplace(*real_, std::move(calls[i].call));
  if (!together) return;
  const WorkPtr closing = real_->endCoalescing();
  for (const auto& each : posted) each->real->end_with(closing);
}

}  // namespace lockstep::test::internal

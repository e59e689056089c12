#include "lockstep/mocks/guests/internal/relay.h"

#include <pthread.h>

#include <cstring>

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "lockstep/mocks/gpu/internal/memory.h"

namespace lockstep::test::guests {
namespace {

using internal::Call, internal::Operation;

/// Neither autograd nor a mode that the program has entered is to see the copies that are made
/// here.
struct Unseen {
  c10::impl::ExcludeDispatchKeyGuard no_modes{c10::python_ks};
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  gpu_internal::Unwatched unwatched;
};

/// An interpreter has no object for it, and so need not be locked to free it.
at::Tensor plain(const at::Tensor& tensor) {
  return gpu_internal::tensor_over(tensor.storage(), tensor);
}

std::string values_of(const at::Tensor& tensor) {
  const Unseen unseen;
  const at::Tensor dense = plain(tensor).contiguous();
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

void write_values(const at::Tensor& tensor, std::string& bytes) {
  const Unseen unseen;
  if (!bytes.empty()) tensor.copy_(at::from_blob(bytes.data(), tensor.sizes(), tensor.options()));
}

bool share_memory(const at::Tensor& one, const at::Tensor& other) {
  return one.is_alias_of(other) && gpu_internal::Region(one).overlaps(gpu_internal::Region(other));
}

}  // namespace

class RelayedCall final : public internal::PostedCall {
 public:
  RelayedCall(Relay& relay, const internal::Request& request, internal::Rules rules)
      : PostedCall(request.summary, rules), number(request.id), relay_(relay) {}

  bool settled() const override { return done && (!failure || thrown_); }
  void wait(const internal::Waiting& how) override {
    if (!done) relay_.wait(*this, how);
    if (!done || !failure) return;
    thrown_ = true;
    std::rethrow_exception(failure);
  }
  void poll() override {
    if (!done) relay_.poll(*this);
  }
  std::exception_ptr error() const override { return done ? failure : nullptr; }
  int source() const override { return sender; }

  /// With the exception that is being handled, which only a wait for this very call throws again.
  void give_up() {
    outputs.clear();
    failure = std::current_exception();
    thrown_ = may_end_unseen = true;
    done = true;
  }

  const int64_t number;
  std::vector<at::Tensor> outputs;
  bool connected = false;
  std::atomic<bool> done = false;  ///< Once set, the two below no longer change.
  std::exception_ptr failure;
  int sender = -1;

 private:
  Relay& relay_;
  std::atomic<bool> thrown_ = false;
};

bool Relay::Waiter::may_go_on() const { return call->done || (only_to_connect && call->connected); }

void Relay::await_values(const Call& call) {
  std::vector<std::shared_ptr<RelayedCall>> writers;
  for (const auto& [number, earlier] : under_way_) {
    const auto writes_to = [&](const std::vector<at::Tensor>& tensors) {
      return std::ranges::find_first_of(tensors, earlier->outputs, share_memory) != tensors.end();
    };
    if (writes_to(call.inputs) || writes_to(call.outputs)) writers.push_back(earlier);
  }
  for (const auto& writer : writers) writer->hold();
}

std::shared_ptr<internal::PostedCall> Relay::post(int key, internal::Rules rules, const Call& call,
                                                  const internal::Request& request,
                                                  std::chrono::milliseconds timeout) {
  const bool is_root = call.root == request.rank;
  const bool gives = call.operation != Operation::kBroadcast || is_root;
  const bool gets = call.operation == Operation::kReduce
                        ? is_root
                        : call.operation != Operation::kBroadcast || !is_root;
  auto posted = std::make_shared<RelayedCall>(*this, request, rules);
  message::Payload payload{
      .flat = call.flat, .reduce_operator = call.reduce_operator, .factor = call.factor};
  for (const at::Tensor& input : call.inputs) {
    if (gives) payload.inputs.push_back(values_of(input));
  }
  for (const at::Tensor& output : call.outputs) {
    payload.output_bytes.push_back(static_cast<int64_t>(output.nbytes()));
    if (gets) posted->outputs.push_back(plain(output));
  }
  under_way_.emplace(request.id, posted);
  posters_.insert(::pthread_self());
  uplink_.tell(message::Post{key, request, std::move(payload), timeout});
  return posted;
}

void Relay::wait(const RelayedCall& call, const internal::Waiting& how) {
  const Uplink::Turn turn(uplink_);
  const Waiter waiter = waiters_[::pthread_self()] = {&call, how.only_to_connect};
  const auto leave = c10::make_scope_exit([this] { waiters_.erase(::pthread_self()); });
  while (!waiter.may_go_on()) {
    const bool blocks = !uplink_.is_busy() && whole_process_waits();
    if (!uplink_.is_busy()) collect({call.number, how, blocks});
    if (!blocks && !waiter.may_go_on()) uplink_.pause();
  }
}

void Relay::poll(const RelayedCall& call) {
  const Uplink::Turn turn(uplink_);
  if (!uplink_.is_busy()) collect({call.number, {}, /*blocks=*/false});
  if (!call.done) uplink_.pause();
}

bool Relay::whole_process_waits() const {
  std::vector<uint64_t> waiting;
  for (const auto& [thread, waiter] : waiters_) {
    if (waiter.may_go_on()) return false;
    waiting.push_back(thread);
  }
  const Interpreter* own = interpreter;
  const std::vector known(posters_.begin(), posters_.end());
  return own == nullptr ||
         own->others_are_idle(waiting.data(), waiting.size(), known.data(), known.size());
}

void Relay::collect(const message::Collect& question) {
  message::News news;
  try {
    news = uplink_.ask(question);
  } catch (const std::exception&) {  // The job is over, and this is its verdict.
    for (const auto& [number, call] : std::exchange(under_way_, {})) call->give_up();
    throw;
  }
  for (const int64_t number : news.connected) {
    if (const auto found = under_way_.find(number); found != under_way_.end())
      found->second->connected = true;
  }
  for (message::Done& done : news.done) {
    const auto entry = under_way_.extract(done.call);
    if (!entry) continue;
    const std::shared_ptr<RelayedCall>& call = entry.mapped();
    try {
      if (done.error) uplink_.pass_on(*done.error);
      for (size_t i = 0; i < call->outputs.size() && !drops_outputs_; ++i)
        write_values(call->outputs[i], done.outputs.at(i));
    } catch (const std::exception&) {
      call->failure = std::current_exception();
    }
    call->outputs.clear();
    call->sender = done.source;
    call->done = true;
  }
}

}  // namespace lockstep::test::guests

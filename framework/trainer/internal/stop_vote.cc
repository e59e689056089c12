#include "lockstep/framework/trainer/internal/stop_vote.h"

#include <csignal>

#include <ATen/ATen.h>

namespace lockstep::internal {
namespace {

constexpr std::array kSignals{SIGUSR1, SIGTERM};
constexpr std::string_view kVotePurpose = "whether to stop";

}  // namespace

StopVote::StopVote(Call& job)
    : job_(job), ranks_(job.communicator()), ballot_(at::zeros({2}, at::kInt)) {
  for (const int signal : kSignals) current_host().catch_signal(signal, true);
}

StopVote::~StopVote() {
  for (const int signal : kSignals) current_host().catch_signal(signal, false);
}

int StopVote::own_signal() {
  return own_signal_ = std::max(own_signal_, current_host().take_signal());
}

c10::intrusive_ptr<c10d::Work> StopVote::start_maximum(const at::Tensor& numbers,
                                                       std::string_view purpose) {
  const ProcessGroupPtr& group = job_.setup().side_group();
  const ScopedLabel label(purpose);
  std::vector<at::Tensor> tensors{numbers};
  // Straight to the backend, which spares every step a trip through the dispatcher.
  return group->getDefaultBackend()->allreduce(tensors, {.reduceOp = c10d::ReduceOp::MAX});
}

void StopVote::post() {
  if (under_way_ || ranks_.world_size() == 1) return;
  const std::span wishes(ballot_.data_ptr<int>(), 2);
  wishes[0] = job_.state().stop_requested ? 1 : 0;
  wishes[1] = own_signal();
  under_way_ = start_maximum(ballot_, kVotePurpose);
}

void StopVote::collect() {
  if (ranks_.world_size() == 1) return agree();
  post();
  std::exchange(under_way_, nullptr)->wait();
  const std::span result(ballot_.data_ptr<int>(), 2);
  stop_ = result[0] != 0;
  signal_ = result[1];
}

void StopVote::agree() {
  const std::vector<double> result = ranks_.reduce_numbers(
      {job_.state().stop_requested ? 1.0 : 0.0, static_cast<double>(own_signal())},
      Communicator::Op::MAX, kVotePurpose);
  stop_ = result[0] != 0;
  signal_ = static_cast<int>(result[1]);
}

bool StopVote::any(bool yes, std::string_view purpose) {
  if (ranks_.world_size() == 1) return yes;
  const at::Tensor answer = at::full({1}, yes ? 1 : 0, at::kInt);
  start_maximum(answer, purpose)->wait();
  return *answer.data_ptr<int>() != 0;
}

}  // namespace lockstep::internal

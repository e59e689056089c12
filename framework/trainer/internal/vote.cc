#include "lockstep/framework/trainer/internal/vote.h"

#include <csignal>

#include <ATen/ATen.h>

namespace lockstep::internal {
namespace {

constexpr std::array kSignals{SIGUSR1, SIGTERM};
constexpr std::string_view kVotePurpose = "whether to stop";

}  // namespace

Vote::Vote(Communicator ranks, ProcessGroupPtr& side_group)
    : ranks_(std::move(ranks)), side_group_(side_group), ballot_(at::zeros({2}, at::kInt)) {
  for (const int signal : kSignals) current_host().catch_signal(signal, true);
}

Vote::~Vote() {
  for (const int signal : kSignals) current_host().catch_signal(signal, false);
}

int Vote::own_signal() { return own_signal_ = std::max(own_signal_, current_host().take_signal()); }

c10::intrusive_ptr<c10d::Work> Vote::start_maximum(const at::Tensor& numbers,
                                                   std::string_view purpose) {
  if (!side_group_) {
    side_group_ = current_host().new_group(ranks_.process_group(), {.backend = "gloo"});
  }
  const ScopedLabel label(purpose);
  std::vector<at::Tensor> tensors{numbers};
  // Straight to the backend, which spares every step a trip through the dispatcher.
  return side_group_->getDefaultBackend()->allreduce(tensors, {.reduceOp = c10d::ReduceOp::MAX});
}

void Vote::post() {
  if (under_way_ || ranks_.world_size() == 1) return;
  const std::span wishes(ballot_.data_ptr<int>(), 2);
  wishes[0] = wants_stop_ ? 1 : 0;
  wishes[1] = own_signal();
  under_way_ = start_maximum(ballot_, kVotePurpose);
}

void Vote::collect() {
  if (ranks_.world_size() == 1) return agree();
  post();
  std::exchange(under_way_, nullptr)->wait();
  const std::span result(ballot_.data_ptr<int>(), 2);
  stop_ = result[0] != 0;
  signal_ = result[1];
}

void Vote::agree() {
  const std::vector<double> result =
      ranks_.reduce_numbers({wants_stop_ ? 1.0 : 0.0, static_cast<double>(own_signal())},
                            Communicator::Op::MAX, kVotePurpose);
  stop_ = result[0] != 0;
  signal_ = static_cast<int>(result[1]);
}

bool Vote::any(bool yes, std::string_view purpose) {
  if (ranks_.world_size() == 1) return yes;
  const at::Tensor answer = at::full({1}, yes ? 1 : 0, at::kInt);
  start_maximum(answer, purpose)->wait();
  return *answer.data_ptr<int>() != 0;
}

}  // namespace lockstep::internal

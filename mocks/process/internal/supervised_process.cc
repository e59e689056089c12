#include "lockstep/mocks/process/internal/supervised_process.h"

#include <csignal>

#include "lockstep/mocks/process/internal/real_gpus.h"

namespace lockstep::test::internal {

SupervisedProcess::SupervisedProcess(RankSetup given, std::shared_ptr<GpuNode> node, RunMode mode,
                                     bool shares_gpu, Channel& channel)
    : Rank(std::move(given), std::move(node)),
      channel_(channel),
      mode_(mode),
      shares_gpu_(shares_gpu) {
  std::thread([this] { read_answers(); }).detach();
}

void SupervisedProcess::read_answers() {
  while (const std::optional<std::string> frame = channel_.receive()) {
    const auto answer = unpack<message::Answer>(*frame);
    std::unique_lock lock(mutex_);
    const auto on_answer = unanswered_.extract(answer.id);
    lock.unlock();
    on_answer.mapped()(answer);
  }
  std::_Exit(EXIT_FAILURE);
}

int64_t SupervisedProcess::tell(const message::Message& message, OnAnswer on_answer) {
  std::unique_lock lock(mutex_);
  const int64_t id = messages_sent_++;
  if (on_answer) unanswered_[id] = std::move(on_answer);
  lock.unlock();
  const bool owns_record = std::this_thread::get_id() == main_thread_;
  if (owns_record && mode_ == RunMode::kGpu) note_real_gpus(*this);
  channel_.send(pack(id, owns_record) + (owns_record ? take_record_update(*this) : "") +
                pack(message));
  return id;
}

std::string SupervisedProcess::exchange(const message::Message& question) {
  std::fflush(stdout);  // No answer may ever come.
  const auto promise = std::make_shared<std::promise<message::Answer>>();
  std::future<message::Answer> coming = promise->get_future();
  tell(question, [promise](const message::Answer& answer) { promise->set_value(answer); });
  message::Answer answer = coming.get();
  if (answer.error) answer.error->rethrow();
  return std::move(answer.reply);
}

void SupervisedProcess::finish_with(const std::function<std::string()>& work) {
  const auto flush = [this] {
    if (probe) probe->flush();
    if (mode_ == RunMode::kGpu && !record.gpu_bytes_at_exit) record.gpu_bytes_at_exit = gpu_bytes();
    std::fflush(nullptr);
  };
  try {
    const std::string result = work();
    flush();
    finish_calls();
    tell(message::Finish{result});
  } catch (...) {
    flush();
    tell(message::Fail{Thrown::from(std::current_exception())});
  }
  while (true) ::pause();
}

int64_t SupervisedProcess::gpu_bytes() {
  return mode_ == RunMode::kGpu ? real_gpu_bytes() : Rank::gpu_bytes();
}

void SupervisedProcess::raise_signal(int signal) {
  publish();
  ::raise(signal);
}

void SupervisedProcess::die(const std::string& reason) {
  tell(message::Die{reason});
  ::raise(SIGKILL);
}

}  // namespace lockstep::test::internal

#include "lockstep/mocks/process/internal/uplink.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "lockstep/mocks/process/internal/hardware.h"

namespace lockstep::test::internal {

Uplink::Uplink(Process& process, Channel& channel, RunMode mode)
    : process_(process), channel_(channel), mode_(mode) {
  process.supervision = this;
  std::thread([this] { read_messages(); }).detach();
}

void Uplink::read_messages() {
  while (const std::optional<std::string> message = channel_.receive()) {
    std::string_view rest = *message;
    const auto id = take<int64_t>(rest);
    if (id == kReply) {
      answer_ = rest;
      answered_.release();
      continue;
    }
    const auto [error, source] = take<std::pair<std::optional<Thrown>, int>>(rest);
    std::unique_lock lock(mutex_);
    const auto release = releases_.extract(id);
    lock.unlock();
    release.mapped()(error, source);
  }
  std::_Exit(EXIT_FAILURE);
}

void Uplink::send(Proxy::Handler handler, const std::string& arguments) {
  const bool owns_record = std::this_thread::get_id() == main_thread_;
  if (owns_record && mode_ == RunMode::kGpu) note_real_gpus(process_);
  channel_.send(pack(handler, owns_record) + (owns_record ? take_record_update(process_) : "") +
                arguments);
}

std::string Uplink::exchange(Proxy::Handler handler, const std::string& arguments) {
  const std::scoped_lock lock(asking_);
  std::fflush(stdout);  // No answer may ever come.
  send(handler, arguments);
  answered_.acquire();
  std::string_view rest = answer_;
  if (const auto error = take<std::optional<Thrown>>(rest)) error->rethrow();
  return std::string(rest);
}

int64_t Uplink::post(Posting posting, Release release, std::function<void()> drain) {
  {
    const std::scoped_lock lock(mutex_);
    posting.id = calls_posted_++;
    releases_[posting.id] = std::move(release);
    drains_[posting.id] = std::move(drain);
  }
  tell([](Proxy& proxy, const Posting& call) { proxy.post(call); }, posting);
  return posting.id;
}

void Uplink::forget(int64_t id) {
  const std::scoped_lock lock(mutex_);
  drains_.erase(id);
}

void Uplink::drain() {
  std::unique_lock lock(mutex_);
  const auto drains = std::exchange(drains_, {});
  lock.unlock();
  for (const auto& [id, wait] : drains) wait();
}

void Uplink::finish_with(const std::function<std::string()>& work) {
  const auto flush = [this] {
    if (process_.probe) process_.probe->flush();
    std::fflush(nullptr);
  };
  try {
    const std::string result = work();
    flush();
    drain();
    tell([](Proxy& proxy, const std::string& value) { proxy.finish(value); }, result);
  } catch (...) {
    flush();
    tell([](Proxy& proxy, const Thrown& thrown) { proxy.fail(thrown); },
         Thrown::from(std::current_exception()));
  }
  while (true) ::pause();
}

void Uplink::publish() {
  tell([](Proxy& /*proxy*/) {});
}

void Uplink::call_supervisor(Process::Note note, const std::string& bytes) {
  tell([](Proxy& proxy, Process::Note function,
          const std::string& text) { function(proxy.process(), text); },
       note, bytes);
}

}  // namespace lockstep::test::internal

#include "lockstep/mocks/sim/internal/thread_stopper.h"

#include <link.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <thread>

namespace lockstep::test::internal {
namespace {

enum class Answer { kNone, kNotNow, kStopped };

constexpr std::chrono::seconds kPatience(1);

thread_local std::atomic<bool> thread_is_exempt = true;
std::atomic<Answer> answer = Answer::kNone;
// The addresses at which a thread may be stopped.
std::atomic<uintptr_t> safe_begin = 0;
std::atomic<uintptr_t> safe_end = 0;

uintptr_t program_counter(const ucontext_t& context) {
#ifdef __aarch64__
  return context.uc_mcontext.pc;
#else
  return context.uc_mcontext.gregs[REG_RIP];
#endif
}

void on_signal(int /*signal*/, siginfo_t* /*info*/, void* context) {
  const uintptr_t address = program_counter(*static_cast<ucontext_t*>(context));
  if (thread_is_exempt || address < safe_begin || address >= safe_end) {
    answer = Answer::kNotNow;
    return;
  }
  answer = Answer::kStopped;
  while (true) ::pause();
}

// The first object that the loader lists is the program itself.
int note_program_code(dl_phdr_info* object, size_t /*size*/, void* /*data*/) {
  for (int i = 0; i < object->dlpi_phnum; ++i) {
    const auto& segment = object->dlpi_phdr[i];
    if (segment.p_type == PT_LOAD && (segment.p_flags & PF_X) != 0) {
      safe_begin = object->dlpi_addr + segment.p_vaddr;
      safe_end = safe_begin + segment.p_memsz;
    }
  }
  return 1;
}

}  // namespace

ThreadStopper::Exemption::Exemption(bool exempt) : previous_(thread_is_exempt.exchange(exempt)) {}

ThreadStopper::Exemption::~Exemption() { thread_is_exempt = previous_; }

ThreadStopper::ThreadStopper() {
  dl_iterate_phdr(note_program_code, nullptr);
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  ::sigaction(SIGURG, &action, &previous_);
}

ThreadStopper::~ThreadStopper() { ::sigaction(SIGURG, &previous_, nullptr); }

bool ThreadStopper::try_stop(pthread_t thread) {
  const auto now = std::chrono::steady_clock::now;
  if (now() - started_ > kPatience) {
    safe_begin = 0;
    safe_end = UINTPTR_MAX;
  }
  answer = Answer::kNone;
  if (::pthread_kill(thread, SIGURG) != 0) return false;
  // A thread that has just ended never answers.
  for (const auto until = now() + 10 * kPatience; answer == Answer::kNone && now() < until;) {
    std::this_thread::yield();
  }
  return answer == Answer::kStopped;
}

}  // namespace lockstep::test::internal

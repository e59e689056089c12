#include "lockstep/mocks/guests/internal/uplink.h"

#include "lockstep/mocks/guests/internal/door.h"

namespace lockstep::test::guests {
namespace {

using internal::pack, internal::unpack;

constinit thread_local int turns_of_thread = 0;

}  // namespace

// A thread that has its turn may need the interpreter, so none waits for a turn with that locked.
Uplink::Turn::Turn(Uplink& uplink) : uplink_(uplink) {
  if (const Interpreter* own = interpreter; own != nullptr && own->holds_lock() != 0) {
    released_ = own;
    thread_state_ = own->release_lock();
  }
  if (turns_of_thread++ == 0) uplink_.mutex_.lock();
}

Uplink::Turn::~Turn() {
  if (--turns_of_thread == 0) uplink_.mutex_.unlock();
  if (released_ != nullptr) released_->take_lock(thread_state_);
}

Uplink::Uplink(int node)
    : channel_(
          Door::knock(lockstep::internal::current_variable(kSupervisorVariable).value_or(""))) {
  channel_.send(pack(message::Hello{node}));
  welcome_ = unpack<message::Welcome>(receive());
}

std::string Uplink::receive() {
  std::optional<std::string> frame = channel_.receive();
  if (!frame) std::_Exit(EXIT_FAILURE);
  return std::move(*frame);
}

void Uplink::tell(const message::Message& message) { channel_.send(take_update() + pack(message)); }

std::string Uplink::exchange(const message::Message& question) {
  std::fflush(stdout);  // No answer may ever come.
  ++askers_;
  if (is_asking_) tell(message::Publish());
  answered_.wait(mutex_, [this] { return !is_asking_; });
  is_asking_ = true;
  tell(question);
  mutex_.unlock();
  auto answer = unpack<message::Answer>(receive());
  mutex_.lock();
  is_asking_ = false;
  --askers_;
  answered_.notify_all();
  if (answer.error) pass_on(*answer.error);
  return std::move(answer.reply);
}

void Uplink::pass_on(const internal::Thrown& thrown) {
  if (thrown.type == internal::Thrown::Type::kMisconfiguration) last_refusal_ = thrown.message;
  thrown.rethrow();
}

void Uplink::pause() { answered_.wait_for(mutex_, std::chrono::milliseconds(1)); }

}  // namespace lockstep::test::guests

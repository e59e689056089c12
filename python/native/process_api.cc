// A Python process as a guest: its start, its end, and what it says of itself.

#include <ATen/CPUGeneratorImpl.h>

#include "lockstep/mocks/guests/internal/guest_backend.h"
#include "lockstep/python/native/c_api.h"

namespace lockstep::python {
namespace {

using test::guests::Guest, test::guests::Uplink;
namespace message = test::guests::message;

std::string place_in_python() {
  const test::guests::Interpreter* python = test::guests::interpreter;
  std::array<char, 512> text{};
  return {text.data(), python != nullptr ? python->write_place(text.data(), text.size()) : 0};
}

}  // namespace

/// Just after torch._C has been imported. `python` must stay valid until lockstep_stop_python.
LOCKSTEP_C_API const char* lockstep_start(const test::guests::Interpreter* python) {
  return error_of([&] {
    Guest::prepare_process();
    test::guests::interpreter = python;
    test::gpu_internal::interpreters_place = place_in_python;
  });
}

LOCKSTEP_C_API void lockstep_stop_python() { test::guests::interpreter = nullptr; }
LOCKSTEP_C_API bool lockstep_is_connected() { return Guest::get_if_made() != nullptr; }
LOCKSTEP_C_API bool lockstep_is_bad_fork() { return Guest::is_bad_fork(); }
LOCKSTEP_C_API void lockstep_forget_parent() { Guest::forget_parent(); }

LOCKSTEP_C_API void lockstep_finish(int status) {
  if (Guest* guest = Guest::get_if_made()) guest->finish(status);
}

LOCKSTEP_C_API const char* lockstep_fail(const char* text, bool out_of_memory) {
  return error_of([&] {
    Guest& guest = Guest::get();
    const std::string& refusal = guest.uplink().last_refusal();
    const bool refused =
        !refusal.empty() && std::string_view(text).find(refusal) != std::string_view::npos;
    guest.fail({out_of_memory ? test::Outcome::kOutOfMemory
                : refused     ? test::Outcome::kMisconfigured
                              : test::Outcome::kCrashed,
                text});
  });
}

LOCKSTEP_C_API const char* lockstep_warn(const char* code, const char* text) {
  return error_of([&] {
    Guest& guest = Guest::get();
    const Uplink::Turn turn(guest.uplink());
    guest.record.warnings.push_back({code, text});
    guest.publish();
  });
}

LOCKSTEP_C_API const char* lockstep_watch(bool watching) {
  return error_of([&] {
    const Uplink::Turn turn(Guest::get().uplink());
    Guest::get().uplink().tell(message::Watch{watching});
  });
}

LOCKSTEP_C_API const char* lockstep_open_store(const char* address, int port, bool serves,
                                               int* real_port) {
  return error_of([&] {
    const Uplink::Turn turn(Guest::get().uplink());
    *real_port = Guest::get().uplink().ask(message::OpenStore{address, port, serves});
  });
}

/// The texts are valid until the next call.
LOCKSTEP_C_API const char* lockstep_take_report(const char** json, const char** text) {
  return error_of([&] {
    static std::pair<std::string, std::string> report;
    const Uplink::Turn turn(Guest::get().uplink());
    report = Guest::get().uplink().ask(message::TakeReport());
    *json = report.first.c_str();
    *text = report.second.c_str();
  });
}

}  // namespace lockstep::python

#include "lockstep/scenarios/internal/events.h"

#include <csignal>
#include <set>

#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/overlap_mistakes.h"

namespace lockstep::test::internal {
namespace {

using lockstep::internal::lower_case;

class EventReader {
 public:
  EventReader(const Document& document, size_t index)
      : document_(document),
        from_(document.root["events"][index]),
        path_(fmt::format("events[{}]", index)) {}

  Event read() const {
    return {.step = from_.value("step", int64_t{0}),
            .ranks = ranks(),
            .action = action(from_["do"].get<std::string>()),
            .file = document_.file,
            .line = document_.line_of(path_),
            .name = from_["do"].get<std::string>()};
  }

  guests::Fault read_fault() const {
    using Kind = guests::Fault::Kind;
    static const std::map<std::string, Kind> kinds{{"kill", Kind::kSignal},
                                                   {"signal", Kind::kSignal},
                                                   {"throw", Kind::kThrow},
                                                   {"stall", Kind::kStall},
                                                   {"partition", Kind::kPartition}};
    const Event event = read();
    if (!kinds.contains(event.name)) {
      document_.refuse(path_, fmt::format("{} needs the scenario's own Trainer. With a program, an "
                                          "event can be kill, signal, throw, stall or partition.",
                                          event.name));
    }
    return {.kind = kinds.at(event.name),
            .step = event.step,
            .ranks = event.ranks,
            .signal = event.name == "signal" ? signal_number() : SIGKILL,
            .duration = event.name == "stall" ? duration() : std::chrono::nanoseconds(),
            .name = event.name,
            .place = fmt::format("{}:{}", std::filesystem::path(event.file).filename().string(),
                                 event.line)};
  }

 private:
  std::chrono::nanoseconds duration() const {
    const std::chrono::duration<double> seconds(needed("duration").get<double>());
    return std::chrono::round<std::chrono::nanoseconds>(seconds);
  }

  std::vector<int> ranks() const {
    auto ranks = from_.value("ranks", std::vector<int>{});
    if (from_.contains("ranks") && ranks.empty()) {
      document_.refuse(path_ + ".ranks", path_ + ".ranks is empty. Leave it out to mean all.");
    }
    return ranks;
  }

  Action action(const std::string& name) const {
    if (name == "barrier") return actions::barrier(device());
    if (name == "all_reduce") return actions::all_reduce(tensor());
    if (name == "all_gather") return actions::all_gather(tensor());
    if (name == "log") {
      return actions::log(from_.value("key", "event"), from_.value("value", 1.0),
                          from_.value("rank_zero_only", false));
    }
    if (name == "allocate") return actions::allocate(needed("bytes").get<int64_t>(), device());
    if (name == "signal") return actions::signal(signal_number());
    if (name == "stall") return actions::stall(duration());
    if (name == "swap") return swap_with_neighbour(from_.value("grouped", false));
    static const std::map<std::string, Action> plain{
        {"save_checkpoint", actions::save_checkpoint()},
        {"stop", actions::stop()},
        {"detach_loss", actions::detach_loss()},
        {"nan_loss", actions::nan_loss()},
        {"perturb_weights", actions::perturb_weights()},
        {"throw", actions::throw_exception()},
        {"kill", actions::kill()},
        {"partition", actions::partition()},
        {"kill_during_checkpoint", actions::kill_during_checkpoint()},
        {"touch_before_wait", touch_before_wait},
        {"forget_wait", forget_wait},
        {"read_copy_early", read_copy_early},
        {"race_streams", race_streams},
        {"free_while_in_use", free_while_in_use},
        {"cross_groups", cross_groups},
        {"reduce_strided", reduce_strided},
        {"skip_backward_collective", skip_backward_collective}};
    return plain.at(name);
  }

  const Json& needed(const char* key) const {
    if (!from_.contains(key)) document_.refuse(path_, fmt::format("{} needs {}.", path_, key));
    return from_[key];
  }

  std::optional<at::Device> device() const {
    if (!from_.contains("device")) return std::nullopt;
    const std::string name = lower_case(from_["device"].get<std::string>());
    if (name == "cpu" || name == "cuda") return at::Device(name);
    const auto index = name.starts_with("cuda:")
                           ? lockstep::internal::parse_integer<int8_t>(name.substr(5))
                           : std::nullopt;
    if (index >= 0) return at::Device(at::kCUDA, *index);
    document_.refuse(
        path_ + ".device",
        fmt::format("{}.device is {}, but must be cpu, cuda or such as cuda:0.", path_,
                    from_["device"].dump(-1, ' ', false, Json::error_handler_t::replace)));
  }

  TensorSpec tensor() const {
    static const std::map<std::string, at::ScalarType> dtypes{
        {"float32", at::kFloat},     {"float64", at::kDouble}, {"float16", at::kHalf},
        {"bfloat16", at::kBFloat16}, {"int64", at::kLong},     {"int32", at::kInt},
        {"int16", at::kShort},       {"int8", at::kChar},      {"uint8", at::kByte},
        {"bool", at::kBool},         {"float", at::kFloat},    {"double", at::kDouble},
        {"half", at::kHalf},         {"long", at::kLong}};
    TensorSpec spec{.dtype = dtypes.at(from_.value("dtype", "float32")), .device = device()};
    take(from_, "shape", spec.shape);
    constexpr int64_t kMostElements = 1 << 24;
    int64_t elements = 1;
    for (const int64_t size : spec.shape) {
      elements *= std::max<int64_t>(size, 1);
      if (elements <= kMostElements) continue;
      document_.refuse(path_ + ".shape",
                       fmt::format("{}.shape has more than {} elements.", path_, kMostElements));
    }
    return spec;
  }

  int signal_number() const {
    static const std::map<std::string, int> signals{
        {"usr1", SIGUSR1}, {"usr2", SIGUSR2}, {"term", SIGTERM}, {"int", SIGINT},  {"hup", SIGHUP},
        {"kill", SIGKILL}, {"quit", SIGQUIT}, {"abrt", SIGABRT}, {"segv", SIGSEGV}};
    std::string name = lower_case(needed("name").get<std::string>());
    if (name.starts_with("sig")) name.erase(0, 3);
    if (signals.contains(name)) return signals.at(name);
    document_.refuse(path_ + ".name", path_ +
                                          ".name must be one of SIGUSR1, SIGUSR2, SIGTERM, SIGINT, "
                                          "SIGHUP, SIGKILL, SIGQUIT, SIGABRT and SIGSEGV.");
  }

  const Document& document_;
  const Json& from_;
  std::string path_;
};

}  // namespace

std::vector<Event> read_events(const Document& document) {
  std::vector<Event> events;
  std::set<int> lines;
  for (size_t i = 0; i < section(document.root, "events").size(); ++i) {
    Event& event = events.emplace_back(EventReader(document, i).read());
    // Each event is a call site of its own, even if the file is all on one line.
    if (!lines.insert(event.line).second) event.file += fmt::format(" (event {})", i + 1);
  }
  return events;
}

std::vector<guests::Fault> read_faults(const Document& document) {
  std::vector<guests::Fault> faults;
  faults.reserve(section(document.root, "events").size());
  for (size_t i = 0; i < section(document.root, "events").size(); ++i)
    faults.push_back(EventReader(document, i).read_fault());
  return faults;
}

}  // namespace lockstep::test::internal

#include "lockstep/job_files/internal/slurm_time.h"

#include <algorithm>
#include <csignal>
#include <cstring>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/unknown.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::lower_case;
using lockstep::internal::parse_integer;
using lockstep::internal::split;

/// M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, rounded up to minutes. 0 means no limit.
std::chrono::minutes read_time(const Option* time) {
  if (time == nullptr) return {};
  const std::string text = lower_case(time->text());
  if (text == "infinite" || text == "unlimited" || text == "-1") return {};
  if (text.empty() || text.find_first_not_of("0123456789:-") != std::string::npos ||
      std::ranges::count(text, ':') > 2 || std::ranges::count(text, '-') > 1) {
    refuse(time->line, "sbatch refuses {}. Write MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS.",
           time->written());
  }
  const auto number = [](std::string_view digits) -> int64_t {
    return digits.empty() ? 0 : parse_integer(digits).value_or(INT32_MAX);
  };
  const auto halves = split(text, '-');
  const auto fields = split(halves.back(), ':');
  int64_t seconds = halves.size() > 1 ? number(halves.front()) * 86400 : 0;
  int64_t unit = halves.size() > 1 || fields.size() == 3 ? 3600 : 60;
  for (const std::string_view field : fields) {
    seconds += number(field) * unit;
    unit /= 60;
  }
  // Longer than this would overflow a clock that counts nanoseconds.
  if (std::chrono::seconds(seconds) > std::chrono::years(100)) return {};
  return std::chrono::ceil<std::chrono::minutes>(std::chrono::seconds(seconds));
}

/// 0 if there is no such signal.
int signal_number(std::string_view name) {
  if (const auto number = parse_integer(name)) return *number > 0 && *number < NSIG ? *number : 0;
  if (name.starts_with("sig")) name.remove_prefix(3);
  for (int signal = 1; signal < NSIG; ++signal) {
    const char* known = ::sigabbrev_np(signal);
    if (known != nullptr && lower_case(known) == name) return signal;
  }
  return 0;
}

/// [{R|B}:]SIGNAL[@SECONDS]
void read_warning(const Option* option, ProgramPlace place, TimeLimit& limit) {
  if (option == nullptr || has_unknown(option->values.front())) return;
  const std::string text = lower_case(option->text());
  const auto flags_and_rest = split(text, ':');
  const auto name_and_lead = split(flags_and_rest.back(), '@');
  const std::string_view flags = flags_and_rest.size() > 1 ? flags_and_rest.front() : "";
  const int signal = signal_number(name_and_lead.front());
  const auto lead = name_and_lead.size() > 1 ? parse_integer<uint16_t>(name_and_lead.back())
                                             : std::optional<uint16_t>(60);
  if (signal == 0 || !lead || flags.find_first_not_of("rb") != std::string_view::npos) {
    refuse(option->line,
           "sbatch refuses {}. Write a signal and up to 65535 seconds, as in USR1@90 or B:USR1@90.",
           option->written());
  }
  const bool to_shell = flags.find('b') != std::string_view::npos;
  if (to_shell ? place.replaces_shell : place.in_step) limit.warning_signal = signal;
  limit.warning_lead = std::chrono::seconds(*lead);
  limit.warns_children = place.in_step;
}

}  // namespace

std::optional<TimeLimit> read_time_limit(const Options& options, ProgramPlace place) {
  TimeLimit limit{.length = read_time(options.find("time"))};
  read_warning(options.find("signal"), place, limit);
  return limit.length.count() > 0 ? std::optional(limit) : std::nullopt;
}

}  // namespace lockstep::test::launchers

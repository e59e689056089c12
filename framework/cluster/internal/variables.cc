#include "lockstep/framework/cluster/internal/variables.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"

namespace lockstep::internal {
namespace {

std::optional<int> read_at_least(int least, const Machine& machine,
                                 std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const auto text = machine.env(name);
    if (!text) continue;
    const auto number = parse_integer(*text);
    if (!number || *number < least) {
      refuse_variable(name, *text, fmt::format("a whole number, {} or more", least));
    }
    return number;
  }
  return std::nullopt;
}

int required(std::optional<int> number, const char* name, std::string_view launcher) {
  if (number) return *number;
  throw IncompleteLaunchError(fmt::format(
      "This process has some of the variables that {0} sets, but not {1}. Start the program with "
      "{0}, or unset the others.",
      launcher, name));
}

}  // namespace

bool all_set(const Machine& machine, std::initializer_list<const char*> names) {
  return std::ranges::all_of(names,
                             [&](const char* name) { return machine.env(name).has_value(); });
}

std::optional<int> read_index(const Machine& machine, std::initializer_list<const char*> names) {
  return read_at_least(0, machine, names);
}

std::optional<int> read_count(const Machine& machine, std::initializer_list<const char*> names) {
  return read_at_least(1, machine, names);
}

int require_index(const Machine& machine, const char* name, std::string_view launcher) {
  return required(read_index(machine, {name}), name, launcher);
}

int require_count(const Machine& machine, const char* name, std::string_view launcher) {
  return required(read_count(machine, {name}), name, launcher);
}

std::optional<std::string> read_main_address(const Machine& machine) {
  const auto text = machine.env("MASTER_ADDR");
  if (!text) return std::nullopt;
  const std::string_view address = trim(*text);
  const bool is_list = address.find_first_of(", \t\n[") != std::string_view::npos;
  const bool has_port = std::ranges::count(address, ':') == 1;  // An IPv6 address has more.
  if (is_list || has_port) {
    refuse_variable("MASTER_ADDR", *text, "one host name or IP address, without a port");
  }
  return std::string(address);
}

std::optional<int> read_main_port(const Machine& machine) {
  const auto text = machine.env("MASTER_PORT");
  if (!text) return std::nullopt;
  const auto port = parse_integer(*text);
  if (!port || *port < 1 || *port > 65535) {
    refuse_variable("MASTER_PORT", *text, "a port, from 1 to 65535");
  }
  return port;
}

void refuse_variable(std::string_view name, std::string_view value, std::string_view expected) {
  throw MisconfigurationError(fmt::format("{}=\"{}\" must be {}.", name, value, expected));
}

}  // namespace lockstep::internal

#include "lockstep/framework/devices/internal/selection.h"

#include <algorithm>
#include <numeric>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep::internal {
namespace {

[[noreturn]] void refuse(const DeviceSelection& selection, std::string_view problem) {
  throw MisconfigurationError(
      fmt::format("{} {}. Give a count such as 2, a list of GPU ids such as [1, 3], or -1 for all.",
                  selection.setting(), problem));
}

void set_count(DeviceSelection& selection, int64_t count) {
  if (count == -1) return;
  if (count < 0) refuse(selection, "is negative");
  if (count == 0 && !selection.from_gpus) refuse(selection, "selects no device");
  if (count > kMaxDevicesPerNode) {
    refuse(selection, fmt::format("is above the limit of {} per node", kMaxDevicesPerNode));
  }
  selection.count = static_cast<int>(count);
}

void set_ids(DeviceSelection& selection, const std::vector<int64_t>& ids) {
  if (ids.empty()) refuse(selection, "selects no device");
  std::set<int64_t> seen;
  for (const int64_t id : ids) {
    if (id < 0 || id >= kMaxDevicesPerNode) {
      refuse(selection, fmt::format("holds {}, which is not a GPU id", id));
    }
    if (!seen.insert(id).second) refuse(selection, fmt::format("repeats GPU {}", id));
    selection.ids.push_back(static_cast<int>(id));
  }
  selection.count = static_cast<int>(ids.size());
}

void set_text(DeviceSelection& selection, std::string_view text) {
  text = trim(text);
  if (text == "-1" || lower_case(text) == "auto") return;
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  if (bracketed) text = text.substr(1, text.size() - 2);

  auto pieces = split(text, ',');
  const bool is_list = selection.from_gpus || bracketed || pieces.size() > 1;
  if (trim(pieces.back()).empty()) pieces.pop_back();  // "3," is a list of one.
  std::vector<int64_t> numbers;
  for (const auto piece : pieces) {
    const auto number = parse_integer<int64_t>(piece);
    if (!number) refuse(selection, fmt::format("holds \"{}\", which is not a whole number", piece));
    numbers.push_back(*number);
  }
  if (is_list || numbers.empty()) {
    set_ids(selection, numbers);
  } else {
    set_count(selection, numbers.front());
  }
}

DeviceSelection parse(const Devices& devices, bool from_gpus) {
  DeviceSelection selection{.from_gpus = from_gpus, .option = from_gpus ? "gpus" : "devices"};
  if (const auto* count = std::get_if<int64_t>(&devices.value())) {
    selection.written = std::to_string(*count);
    set_count(selection, *count);
  } else if (const auto* ids = std::get_if<std::vector<int64_t>>(&devices.value())) {
    selection.written = fmt::format("[{}]", fmt::join(*ids, ", "));
    set_ids(selection, *ids);
  } else if (const auto* text = std::get_if<std::string>(&devices.value())) {
    selection.written = fmt::format("\"{}\"", *text);
    set_text(selection, *text);
  }
  return selection;
}

bool is_unset(const Devices& devices) {
  return std::holds_alternative<std::monostate>(devices.value());
}

bool is_auto(const Devices& devices) {
  const auto* text = std::get_if<std::string>(&devices.value());
  return text != nullptr && lower_case(trim(*text)) == "auto";
}

/// What CUDA_VISIBLE_DEVICES has done to the GPUs that were asked for, and the fix.
std::string explain_hiding(const DeviceSelection& selection, int visible_gpus,
                           const std::string& visible_devices) {
  const std::string cause =
      fmt::format(" CUDA_VISIBLE_DEVICES={} hides any others", visible_devices);
  if (selection.ids.empty()) return cause + ". List more GPUs there, or ask for fewer.";
  const auto listed = split(visible_devices, ',');
  std::vector<int64_t> renumbered;
  for (const int id : selection.ids) {
    const auto found = std::ranges::find(listed, id, [](auto each) { return parse_integer(each); });
    if (found - listed.begin() >= std::min<int64_t>(visible_gpus, std::ssize(listed))) {
      return cause + ", and numbers those that it lists from 0. Select by those numbers.";
    }
    renumbered.push_back(found - listed.begin());
  }
  const bool one = renumbered.size() == 1;
  return fmt::format("{}, and numbers those that it lists from 0, so {} {} {} now {}. Set {}=[{}].",
                     cause, one ? "GPU" : "GPUs", fmt::join(selection.ids, " and "),
                     one ? "is" : "are", fmt::join(renumbered, " and "), selection.option,
                     fmt::join(renumbered, ", "));
}

}  // namespace

DeviceSelection parse_devices(const Devices& devices, const Devices& gpus) {
  DeviceSelection current = parse(devices, /*from_gpus=*/false);
  if (is_unset(gpus)) return current;
  DeviceSelection older = parse(gpus, /*from_gpus=*/true);
  if (!is_unset(devices) && !is_auto(devices)) {
    throw MisconfigurationError(
        fmt::format("{} and {} both select devices. Keep devices, and remove gpus.",
                    current.setting(), older.setting()));
  }
  return older;
}

std::vector<int> select_gpus(const DeviceSelection& selection, int visible_gpus,
                             const std::optional<std::string>& visible_devices) {
  if (selection.count == 0) return {};
  if (visible_gpus == 0) {
    throw MisconfigurationError(fmt::format(
        "{} asks for GPUs, but this process sees none. Check CUDA_VISIBLE_DEVICES{} and the job's "
        "GPU request, or train with accelerator=cpu.",
        selection.setting(),
        visible_devices ? fmt::format(", which is {:?},", *visible_devices) : ""));
  }
  std::vector<int> visible(visible_gpus);
  std::iota(visible.begin(), visible.end(), 0);
  const int needed =
      selection.ids.empty() ? selection.count.value_or(0) : std::ranges::max(selection.ids) + 1;
  if (needed > visible_gpus) {
    const std::string asked = selection.ids.empty()
                                  ? counted(needed, "GPU")
                                  : fmt::format("GPUs [{}]", fmt::join(selection.ids, ", "));
    throw MisconfigurationError(fmt::format(
        "{} asks for {}, but this process sees only {}: [{}].{}", selection.setting(), asked,
        counted(visible_gpus, "GPU"), fmt::join(visible, ", "),
        visible_devices ? explain_hiding(selection, visible_gpus, *visible_devices) : ""));
  }
  if (!selection.ids.empty()) return selection.ids;
  visible.resize(selection.count.value_or(visible_gpus));
  return visible;
}

}  // namespace lockstep::internal

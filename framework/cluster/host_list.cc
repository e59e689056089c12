#include "lockstep/framework/cluster/host_list.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep {
namespace {

constexpr size_t kMaxNameLength = 255;  // That of a DNS name.

struct Range {
  int64_t low;
  int64_t high;
  size_t width;
};

/// Literal text, and the bracketed group that follows it, if any.
struct Segment {
  std::string_view text;
  std::vector<Range> ranges;
};

using Pattern = std::vector<Segment>;

class Reader {
 public:
  explicit Reader(std::string_view list) : list_(list), rest_(list) {
    skip_separators();
    if (rest_.empty()) refuse("it names no host");
  }

  bool done() const { return rest_.empty(); }

  Pattern next() {
    Pattern pattern;
    size_t length = 0;
    do {
      Segment segment{.text = rest_.substr(0, rest_.find_first_of("[], \t\r\n"))};
      rest_.remove_prefix(segment.text.size());
      if (rest_.starts_with(']')) refuse("a ']' has no '['");
      if (rest_.starts_with('[')) segment.ranges = read_group();
      length += segment.text.size() + (segment.ranges.empty() ? 0 : 1);
      if (length > kMaxNameLength) refuse("a name is longer than 255 characters");
      pattern.push_back(std::move(segment));
    } while (!rest_.empty() && kSeparators.find(rest_.front()) == std::string_view::npos);
    skip_separators();
    return pattern;
  }

  [[noreturn]] void refuse(std::string_view problem) const {
    throw MisconfigurationError(fmt::format("Cannot read the host list \"{}{}\": {}.",
                                            list_.substr(0, 200), list_.size() > 200 ? "..." : "",
                                            problem));
  }

 private:
  static constexpr std::string_view kSeparators = ", \t\r\n";

  void skip_separators() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(kSeparators), rest_.size()));
  }

  std::vector<Range> read_group() {
    const size_t close = rest_.find(']');
    if (close == std::string_view::npos) refuse("a '[' is never closed");
    std::vector<Range> ranges;
    for (const auto item : internal::split(rest_.substr(1, close - 1), ',')) {
      const auto ends = internal::split(internal::trim(item), '-');
      const auto low = internal::parse_integer<int64_t>(ends.front());
      const auto high = internal::parse_integer<int64_t>(ends.back());
      if (ends.size() > 2 || !low || !high || ends.front().size() > 18) {
        refuse(fmt::format("\"{}\" is neither a number nor a range", item.substr(0, 40)));
      }
      if (*low > *high) refuse(fmt::format("the range {} runs backwards", item));
      ranges.push_back({*low, *high, ends.front().size()});
    }
    rest_.remove_prefix(close + 1);
    return ranges;
  }

  std::string_view list_;
  std::string_view rest_;
};

/// Saturates just above the limit.
int64_t count(const Pattern& pattern) {
  constexpr int64_t kTooMany = kMaxHosts + 1;
  int64_t names = 1;
  for (const auto& segment : pattern) {
    int64_t numbers = segment.ranges.empty() ? 1 : 0;
    for (const auto& range : segment.ranges) {
      numbers = std::min(numbers + std::min(range.high - range.low, kTooMany) + 1, kTooMany);
    }
    names = std::min(names * numbers, kTooMany);
  }
  return names;
}

void expand(const Pattern& pattern, size_t index, const std::string& prefix,
            std::vector<std::string>& hosts) {
  if (index == pattern.size()) {
    hosts.push_back(prefix);
    return;
  }
  const auto& [text, ranges] = pattern[index];
  if (ranges.empty()) expand(pattern, index + 1, prefix + std::string(text), hosts);
  for (const auto& range : ranges) {
    for (int64_t offset = 0; offset <= range.high - range.low; ++offset) {
      expand(pattern, index + 1,
             fmt::format("{}{}{:0{}}", prefix, text, range.low + offset, range.width), hosts);
    }
  }
}

}  // namespace

std::vector<std::string> expand_host_list(std::string_view list) {
  std::vector<std::string> hosts;
  hosts.reserve(count_hosts(list));
  for (Reader reader(list); !reader.done();) expand(reader.next(), 0, "", hosts);
  return hosts;
}

std::string first_host(std::string_view list) {
  std::string name;
  for (const auto& [text, ranges] : Reader(list).next()) {
    name += text;
    if (!ranges.empty()) name += fmt::format("{:0{}}", ranges.front().low, ranges.front().width);
  }
  return name;
}

int count_hosts(std::string_view list) {
  int64_t hosts = 0;
  for (Reader reader(list); !reader.done();) {
    hosts += count(reader.next());
    if (hosts > kMaxHosts) reader.refuse(fmt::format("it names more than {} hosts", kMaxHosts));
  }
  return static_cast<int>(hosts);
}

std::optional<std::vector<int>> unfold_counts(std::string_view text) {
  std::vector<int> counts;
  for (auto run : internal::split(internal::trim(text), ',')) {
    int repeats = 1;
    if (const size_t open = run.find("(x"); open != std::string_view::npos && run.ends_with(')')) {
      repeats = internal::parse_integer(run.substr(open + 2, run.size() - open - 3)).value_or(0);
      run = run.substr(0, open);
    }
    const int count = internal::parse_integer(run).value_or(0);
    if (count < 1 || repeats < 1 || repeats > kMaxHosts - std::ssize(counts)) return std::nullopt;
    counts.insert(counts.end(), repeats, count);
  }
  return counts;
}

}  // namespace lockstep

#include "lockstep/job_files/internal/options.h"

#include <algorithm>
#include <set>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/unknown.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {

const std::string& Option::text() const {
  static const std::string kNone;
  if (values.empty()) return kNone;
  if (const auto reason = doubt(values.front())) {
    refuse(line, "{} decides the launch, but {}. Write the value out, or set it in the script.",
           written(), *reason);
  }
  return values.front();
}

int Option::number(int least, std::optional<std::string_view> part) const {
  const auto number = lockstep::internal::parse_integer<int64_t>(part.value_or(text()));
  if (!number || *number < least) {
    const char* hint = "";
    if (text().find('$') != std::string::npos) hint = " Variables are not expanded here.";
    if (text() == "=") hint = " Remove the blanks around the '='.";
    refuse(line, "--{} needs a whole number, {} or more, but got \"{}\".{}", name, least, text(),
           hint);
  }
  if (*number > kMaxProcesses)
    refuse(line, "{} is above the limit of {}.", written(), kMaxProcesses);
  return static_cast<int>(*number);
}

std::string Option::written() const {
  return values.empty() ? "--" + name : fmt::format("--{}={}", name, shown(values.front()));
}

const Option* Options::find(std::string_view name) const {
  const auto found = std::find_if(options_.rbegin(), options_.rend(),
                                  [&](const Option& option) { return option.name == name; });
  return found == options_.rend() ? nullptr : &*found;
}

std::optional<std::string> Options::text(std::string_view name) const {
  const Option* option = find(name);
  return option != nullptr ? std::optional(option->text()) : std::nullopt;
}

std::optional<int> Options::count(std::string_view name) const {
  const Option* option = find(name);
  return option != nullptr ? std::optional(option->number(1)) : std::nullopt;
}

int Options::line(std::string_view name) const {
  const Option* option = find(name);
  return option != nullptr ? option->line : 0;
}

void Options::add(const Options& stronger) {
  options_.insert(options_.end(), stronger.options_.begin(), stronger.options_.end());
}

OptionTable::OptionTable(std::string program, std::string_view entries, Style style)
    : program_(std::move(program)), style_(style) {
  for (const auto entry : lockstep::internal::split(entries, ' ')) {
    if (entry.empty()) continue;
    const auto names = lockstep::internal::split(entry.substr(0, entry.find_first_of("=?")), '|');
    for (const auto name : names) {
      entries_[std::string(name)] = {std::string(names.front()),
                                     static_cast<size_t>(std::ranges::count(entry, '=')),
                                     entry.ends_with('?')};
    }
  }
}

const OptionTable::Entry& OptionTable::find_long(std::string name, int line) const {
  if (style_.underscores) std::ranges::replace(name, '_', '-');
  const auto exact = entries_.find(name);
  if (exact != entries_.end() && (name.size() > 1 || style_.single_dash)) return exact->second;

  std::set<std::string> matches;
  for (auto it = entries_.lower_bound(name);
       !style_.single_dash && it != entries_.end() && it->first.starts_with(name); ++it) {
    if (it->first.size() > 1) matches.insert(it->second.name);
  }
  if (matches.empty()) {
    refuse(line, "{} has no option --{}. Check its spelling.", program_, shown(name));
  }
  if (matches.size() > 1) {
    refuse(line, "{} finds --{} ambiguous. Write one of: --{}.", program_, name,
           fmt::join(matches, ", --"));
  }
  return entries_.find(*matches.begin())->second;
}

Option OptionTable::complete(const Entry& entry, std::optional<std::string> attached, int line,
                             std::span<const Word>& words) const {
  Option option{.name = entry.name, .line = line};
  if (attached) {
    if (entry.values == 0 && !entry.optional_value) {
      refuse(line, "{} takes no value for --{}.", program_, entry.name);
    }
    option.values.push_back(std::move(*attached));
  }
  for (; option.values.size() < entry.values; words = words.subspan(1)) {
    if (words.empty()) refuse(line, "{} needs a value for --{}.", program_, entry.name);
    option.values.push_back(words.front().text);
  }
  return option;
}

Options OptionTable::parse(std::span<const Word>& words) const {
  Options options;
  while (!words.empty()) {
    const auto& [text, line] = words.front();
    const bool vanishes = !text.empty() && with_unset_as_empty(text).empty();
    if (!vanishes && (text.size() < 2 || text.front() != '-')) break;
    words = words.subspan(1);
    if (vanishes) continue;
    if (text == "--") break;

    if (text[1] == '-' || style_.single_dash) {
      const size_t start = text[1] == '-' ? 2 : 1;
      const size_t equals = text.find('=');
      std::optional<std::string> attached;
      if (equals != std::string::npos) attached = text.substr(equals + 1);
      options.add(
          complete(find_long(text.substr(start, equals - start), line), attached, line, words));
      continue;
    }
    for (size_t i = 1; i < text.size(); ++i) {
      const auto found = entries_.find(text.substr(i, 1));
      if (found == entries_.end()) refuse(line, "{} has no option {}.", program_, shown(text));
      const Entry& entry = found->second;
      const bool takes_rest = (entry.values > 0 || entry.optional_value) && i + 1 < text.size();
      options.add(complete(entry, takes_rest ? std::optional(text.substr(i + 1)) : std::nullopt,
                           line, words));
      if (takes_rest) break;
    }
  }
  return options;
}

Options OptionTable::parse_all(std::span<const Word> words) const {
  Options options = parse(words);
  if (words.empty()) return options;
  for (const Option& option : options.all()) {
    if (!option.values.empty() && option.values.front() == "=") option.number(0);
  }
  refuse(words.front().line,
         "{} refuses the word \"{}\", which is not an option. Remove it, quote the value that it "
         "belongs to, or put a '#' before it.",
         program_, shown(words.front().text));
}

}  // namespace lockstep::test::launchers

#include "lockstep/job_files/internal/options.h"

#include <algorithm>
#include <set>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/unknown.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {
namespace {

constexpr size_t kMaxForeign = 64;

/// Whether so many letters added, dropped, changed or swapped turn one name into the other.
bool within_edits(std::string_view a, std::string_view b, int edits) {
  while (!a.empty() && !b.empty() && a.front() == b.front()) {
    a.remove_prefix(1);
    b.remove_prefix(1);
  }
  if (a.empty() || b.empty()) return std::ssize(a) + std::ssize(b) <= edits;
  if (edits-- == 0) return false;
  const bool swapped = a.size() > 1 && b.size() > 1 && a[0] == b[1] && a[1] == b[0];
  return within_edits(a.substr(1), b, edits) || within_edits(a, b.substr(1), edits) ||
         within_edits(a.substr(1), b.substr(1), edits) ||
         (swapped && within_edits(a.substr(2), b.substr(2), edits));
}

}  // namespace

const std::string& Option::text() const {
  static const std::string kNone;
  if (values.empty()) return kNone;
  if (doubt(values.front())) require_known(values.front(), written(), line);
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
    cannot_tell(line, "{} is above the limit of {}.", written(), kMaxProcesses);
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
  foreign.insert(foreign.end(), stronger.foreign.begin(), stronger.foreign.end());
  if (stronger.unread) unread = stronger.unread;
}

void Options::keep_last() {
  std::set<std::string> seen;
  std::ranges::reverse(options_);
  std::erase_if(options_, [&](const Option& option) { return !seen.insert(option.name).second; });
  std::ranges::reverse(options_);
}

void Options::drop_doubtful(std::initializer_list<std::string_view> names) {
  std::erase_if(options_, [&](const Option& option) {
    return std::ranges::count(names, option.name) > 0 &&
           std::ranges::any_of(option.values,
                               [](const std::string& value) { return doubt(value).has_value(); });
  });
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

const OptionTable::Entry* OptionTable::find_long(std::string name, int line) const {
  if (style_.underscores) std::ranges::replace(name, '_', '-');
  const auto exact = entries_.find(name);
  if (exact != entries_.end() && (name.size() > 1 || style_.single_dash)) return &exact->second;
  if (const auto family = entries_.find(name.substr(0, name.find('-')) + "-*");
      family != entries_.end()) {
    return &family->second;
  }

  std::set<std::string> matches;
  for (auto it = entries_.lower_bound(name);
       style_.abbreviations && it != entries_.end() && it->first.starts_with(name); ++it) {
    if (it->first.size() > 1) matches.insert(it->second.name);
  }
  if (matches.size() > 1) {
    refuse(line, "{} finds --{} ambiguous. Write one of: --{}.", program_, name,
           fmt::join(matches, ", --"));
  }
  return matches.empty() ? nullptr : &entries_.find(*matches.begin())->second;
}

void OptionTable::take_other(const Word& word, const std::string& name, Options& options) const {
  require_known(name, word.text, word.line);
  if (style_.others == Others::kUnknown || options.foreign.size() == kMaxForeign) {
    cannot_tell(word.line, "{}'s option {} is not simulated. Check the job without it.", program_,
                shown(word.text));
  }
  std::string plain = lockstep::internal::lower_case(name);
  std::ranges::replace(plain, '_', '-');
  const int most_edits = plain.size() < 5 ? 0 : plain.size() < 10 ? 1 : 2;
  for (int edits = 0; edits <= most_edits; ++edits) {
    for (const auto& [known, entry] : entries_) {
      if (known.size() == 1 || !within_edits(plain, known, edits)) continue;
      refuse(word.line, "{} has no option --{}. Write --{}.", program_, name, known);
    }
  }
  if (style_.others == Others::kRefused) {
    refuse(word.line, "{} has no option --{}. Check its spelling.", program_, name);
  }
  options.foreign.push_back({"--" + name, word.line});
}

bool OptionTable::is_option(const std::string& word) const {
  if (word.size() < 2 || word.front() != '-') return false;
  const bool is_long = word[1] == '-' || style_.single_dash;
  const size_t start = word[1] == '-' ? 2 : 1;
  std::string name = word.substr(start, is_long ? word.find('=') - start : 1);
  if (style_.underscores) std::ranges::replace(name, '_', '-');
  return entries_.contains(name);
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
    // A name and a value may also be one word, as in -genv NAME=VALUE.
    if (!option.values.empty() && option.values.front().find('=') != std::string::npos) break;
    if (words.empty()) refuse(line, "{} needs a value for --{}.", program_, entry.name);
    option.values.push_back(words.front().text);
  }
  return option;
}

Options OptionTable::parse(std::span<const Word>& words) const {
  Options options;
  while (!words.empty()) {
    const Word& word = words.front();
    const auto& [text, line] = word;
    if (is_mark(text)) {
      if (condition_in(text)) require_known(text, text, line);
      options.unread = word;
      // Unless an option follows, it may as well be the program.
      if (words.size() == 1 || !(is_mark(words[1].text) || is_option(words[1].text))) break;
      words = words.subspan(1);
      continue;
    }
    if (text.size() < 2 || text.front() != '-') break;
    words = words.subspan(1);
    if (text == "--") break;

    if (text[1] == '-' || style_.single_dash) {
      const size_t start = text[1] == '-' ? 2 : 1;
      const size_t equals = text.find('=');
      std::optional<std::string> attached;
      if (equals != std::string::npos) attached = text.substr(equals + 1);
      const std::string name = text.substr(start, equals - start);
      if (const Entry* entry = find_long(name, line)) {
        options.add(complete(*entry, attached, line, words));
      } else {
        take_other(word, name, options);
      }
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
  Options options;
  while (true) {
    const size_t before = words.size();
    const Word* const first = words.data();
    const Options part = parse(words);
    options.add(part);
    if (words.empty()) return options;
    require_known(words.front().text, words.front().text, words.front().line);
    // A plugin's option may take the next word for its value.
    if (part.foreign.empty() || first[before - words.size() - 1].text != part.foreign.back().text) {
      break;
    }
    if (options.foreign.size() > kMaxForeign) {
      cannot_tell(words.front().line, "More than {} options are not {}'s own.", kMaxForeign,
                  program_);
    }
    words = words.subspan(1);
  }
  for (const Option& option : options.all()) {
    if (!option.values.empty() && option.values.front() == "=") option.number(0);
  }
  refuse(words.front().line,
         "{} refuses the word \"{}\", which is not an option. Remove it, quote the value that it "
         "belongs to, or put a '#' before it.",
         program_, shown(words.front().text));
}

}  // namespace lockstep::test::launchers

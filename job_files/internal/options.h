// Reads a launcher's command line as getopt_long does, and remembers the line of each option.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::test::launchers {

struct Word {
  std::string text;
  int line = 0;
};
using Words = std::vector<Word>;

struct Option {
  std::string name;
  std::vector<std::string> values;
  int line = 0;

  /// The first value. Refuses one that is in doubt.
  const std::string& text() const;
  /// `part` of the value, or all of it, as a number from `least` up to a limit.
  int number(int least, std::optional<std::string_view> part = std::nullopt) const;
  /// Such as "--nodes=2".
  std::string written() const;
};

class Options {
 public:
  /// The last of that name, or null.
  const Option* find(std::string_view name) const;
  std::optional<std::string> text(std::string_view name) const;
  std::optional<int> count(std::string_view name) const;
  int line(std::string_view name) const;

  const std::vector<Option>& all() const { return options_; }
  void add(Option option) { options_.push_back(std::move(option)); }
  /// Adds options that overrule these.
  void add(const Options& stronger);
  /// Removes all but the last of each name.
  void keep_last();
  /// Removes those of these names whose value is in doubt, for options that can be done without.
  void drop_doubtful(std::initializer_list<std::string_view> names);

  /// A word among or just after the options that is wholly in doubt, and may hold more of them.
  std::optional<Word> unread;
  /// Options that the launcher itself lacks, and that are taken to be a plugin's.
  Words foreign;

 private:
  std::vector<Option> options_;
};

class OptionTable {
 public:
  /// What an option that is not in the table means.
  enum class Others : uint8_t {
    kRefused,
    kPlugins,  ///< A long one is a plugin's, unless it is a slip of the pen.
    kUnknown,  ///< The table is not complete.
  };

  struct Style {
    bool underscores = false;  ///< --a_b means --a-b.
    bool single_dash = false;  ///< -name means --name.
    bool abbreviations = true;
    Others others = Others::kRefused;
  };

  /// `entries` are separated by blanks. Each is a name and its aliases joined by '|', then a '='
  /// for each value that it needs, or '?' for one that may be attached: "nodes|N= exclusive?". A
  /// name such as "fsdp-*" stands for all that start so.
  OptionTable(std::string program, std::string_view entries, Style style);

  /// Takes the options from the front of `words`, and leaves the command that follows them.
  Options parse(std::span<const Word>& words) const;
  /// For words that must all be options.
  Options parse_all(std::span<const Word> words) const;

 private:
  struct Entry {
    std::string name;
    size_t values = 0;
    bool optional_value = false;
  };

  /// Null if there is none.
  const Entry* find_long(std::string name, int line) const;
  void take_other(const Word& word, const std::string& name, Options& options) const;
  bool is_option(const std::string& word) const;
  Option complete(const Entry& entry, std::optional<std::string> attached, int line,
                  std::span<const Word>& words) const;

  std::string program_;
  Style style_;
  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace lockstep::test::launchers

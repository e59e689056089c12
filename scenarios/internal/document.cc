#include "lockstep/scenarios/internal/document.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstring>
#include <fstream>
#include <numeric>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/yaml.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/invisible.h"
#include "lockstep/job_files/internal/json_escapes.h"
#include "lockstep/scenarios/internal/units.h"
#include "lockstep/scenarios/scenario_error.h"

namespace lockstep::test::internal {
namespace {

using lockstep::internal::lower_case;
using lockstep::internal::trim;

/// A value of the wrong type or range, unlike a key that does not exist.
struct BadValue : ScenarioError {
  using ScenarioError::ScenarioError;
};

std::string shortened(std::string_view text) {
  constexpr size_t kLongest = 60;
  return fmt::format("{:?}{}", text.substr(0, kLongest), text.size() > kLongest ? "..." : "");
}

size_t edit_distance(std::string_view one, std::string_view other) {
  std::vector<size_t> row(other.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : one) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t changed = diagonal + (letter == other[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({changed, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

std::string nearest_key(const std::string& key, const Json& properties) {
  const std::string wanted = lower_case(key.substr(0, 64));
  std::pair<size_t, std::string> best{SIZE_MAX, ""};
  for (const auto& [name, type] : properties.items()) {
    const size_t distance = edit_distance(wanted, name);
    // A name cut short, such as "gpus" for "gpus_per_node", is as near as a slip of the finger.
    const bool part = wanted.size() > 2 && name.find(wanted) != std::string::npos;
    best = std::min(best, {part ? std::min<size_t>(distance, 2) : distance, name});
  }
  return best.second;
}

std::string describe(const Json& schema) {
  if (schema.contains("anyOf")) {
    std::vector<std::string> choices;
    for (const Json& choice : schema["anyOf"]) choices.push_back(describe(choice));
    return fmt::format("{}", fmt::join(choices, ", or "));
  }
  if (schema.contains("enum")) {
    return fmt::format("one of {}",
                       fmt::join(schema["enum"].get<std::vector<std::string>>(), ", "));
  }
  if (schema.contains("format")) {
    if (schema["format"] == "rate") return "a rate such as 400Gb/s or 50GB/s";
    return schema["format"] == "size" ? "a size such as 80GiB" : "a duration such as 30s or 10m";
  }
  const Json& type = schema["type"];
  if (type == "object") return "a map of keys and values";
  if (type == "array") return "a list";
  if (type == "boolean") return "true or false";
  if (type == "null") return "null";
  if (type != "integer" && type != "number") return "a single value";
  std::string text = type == "integer" ? "a whole number" : "a number";
  if (schema.contains("minimum")) text += " from " + schema["minimum"].dump();
  if (schema.contains("maximum")) text += " to " + schema["maximum"].dump();
  return schema.contains("x-unquoted") ? text + " without quotes" : text;
}

template <typename T>
std::optional<Json> parse_number(std::string_view text, const Json& schema) {
  text = trim(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || end != text.end()) return std::nullopt;
  // Written so that NaN is outside every range.
  if (schema.contains("minimum") && !(value >= schema["minimum"].get<T>())) return std::nullopt;
  if (schema.contains("maximum") && !(value <= schema["maximum"].get<T>())) return std::nullopt;
  return value;
}

std::optional<Json> parse_scalar(const YAML::Node& node, const Json& schema) {
  const std::string& text = node.Scalar();
  const Json& type = schema["type"];
  if (type == "number") {
    const std::string word = lower_case(text);
    const bool yaml_only = word.ends_with(".nan") || word.ends_with(".inf");
    return parse_number<double>(yaml_only ? std::string(word).erase(word.size() - 4, 1) : word,
                                schema);
  }
  if (type == "integer") {
    if (schema.contains("x-unquoted") && node.Tag() == "!") return std::nullopt;
    return parse_number<int64_t>(text, schema);
  }
  if (type == "boolean") {
    bool value = false;
    if (!YAML::convert<bool>::decode(YAML::Node(lower_case(text)), value)) return std::nullopt;
    return value;
  }
  if (schema.contains("format")) {
    const auto found = [](const auto& value) {
      return value ? std::optional(Json(*value)) : std::nullopt;
    };
    if (schema["format"] == "rate") return found(parse_rate(text));
    return schema["format"] == "size" ? found(parse_bytes(text)) : found(parse_seconds(text));
  }
  if (schema.contains("enum")) {
    Json word = lower_case(trim(text));
    if (std::ranges::count(schema["enum"], word) == 0) return std::nullopt;
    return word;
  }
  if (type == "object" || type == "array" || type == "null") return std::nullopt;
  return text;
}

class Reader {
 public:
  explicit Reader(Document& document) : document_(document) {}

  Json read(const YAML::Node& node, const Json& schema, const std::string& path, int line) {
    spend(1 + (node.IsScalar() ? std::ssize(node.Scalar()) / 32 : 0), line);
    const bool several = schema.contains("anyOf");
    for (const Json& choice : several ? std::span(schema["anyOf"].get_ref<const Json::array_t&>())
                                      : std::span(&schema, 1)) {
      const Json& type = choice["type"];
      if (node.IsMap() && type == "object") return read_map(node, choice, path, line);
      if (node.IsSequence() && type == "array") return read_list(node, choice, path, line);
      if (node.IsNull() && type == "null") return nullptr;
      if (!node.IsScalar()) continue;
      if (std::optional<Json> value = parse_scalar(node, choice)) return std::move(*value);
    }
    const std::string found = node.IsScalar()     ? shortened(node.Scalar())
                              : node.IsSequence() ? "a list"
                              : node.IsMap()      ? "a map"
                                                  : "empty";
    fail<BadValue>(line, "{} is {}, but must be {}.", name_of(path), found, describe(schema));
  }

 private:
  struct Entry {
    std::string key;
    YAML::Node value;
    int line = 0;
  };

  static std::string name_of(const std::string& path) { return path.empty() ? "the file" : path; }
  static int line_of(const YAML::Node& node) { return node.Mark().line + 1; }

  template <typename Failure = ScenarioError, typename... Arguments>
  [[noreturn]] void fail(int line, fmt::format_string<Arguments...> format,
                         Arguments&&... arguments) const {
    throw Failure(document_.file, line, fmt::format(format, std::forward<Arguments>(arguments)...));
  }

  void spend(int64_t values, int line) {
    values_ += values;
    if (values_ <= kMaxScenarioValues) return;
    fail(line, "with its aliases expanded, the file has more than {} values.", kMaxScenarioValues);
  }

  /// A map's own entries, and then those that "<<" merges into it.
  void collect(const YAML::Node& map, int depth, std::set<std::string>& taken,
               std::vector<Entry>& entries) {
    constexpr int kDeepestMerge = 32;
    if (!map.IsMap()) fail(line_of(map), "<< must merge a map, or a list of maps.");
    if (depth > kDeepestMerge) fail(line_of(map), "merges nest more than {} deep.", kDeepestMerge);
    std::map<std::string, int> own;
    std::vector<YAML::Node> merged;
    spend(1, line_of(map));
    for (const auto& pair : map) {
      const int line = line_of(pair.first);
      if (!pair.first.IsScalar()) fail(line, "a key must be plain text.");
      const std::string& key = pair.first.Scalar();
      spend(1 + std::ssize(key) / 32, line);
      if (const auto [first, added] = own.emplace(key, line); !added) {
        fail(line, "duplicate key {}, which line {} has given already.", shortened(key),
             first->second);
      }
      if (key != "<<") {
        if (taken.insert(key).second) entries.push_back({key, pair.second, line});
      } else if (pair.second.IsSequence()) {
        for (const YAML::Node& each : pair.second) merged.push_back(each);
      } else {
        merged.push_back(pair.second);
      }
    }
    for (const YAML::Node& each : merged) collect(each, depth + 1, taken, entries);
  }

  const Json& type_of(const Entry& entry, const Json& schema, const std::string& path) const {
    if (schema.contains("propertyNames") && !lockstep::internal::parse_integer(entry.key)) {
      fail(entry.line, "{} is keyed by number, not by {}.", path, shortened(entry.key));
    }
    if (!schema.contains("properties")) return schema["additionalProperties"];
    const Json& properties = schema["properties"];
    if (properties.contains(entry.key)) return properties[entry.key];
    fail(entry.line, R"(unknown key {} in {}. The nearest known key is "{}".)",
         shortened(entry.key), name_of(path), nearest_key(entry.key, properties));
  }

  Json read_map(const YAML::Node& node, const Json& schema, const std::string& path, int line) {
    std::set<std::string> taken;
    std::vector<Entry> entries;
    collect(node, 0, taken, entries);
    const bool for_job = schema.contains("x-checked-by-job");
    job_depth_ += for_job ? 1 : 0;
    Json::object_t map;
    for (const Entry& entry : entries) {
      const Json& type = type_of(entry, schema, path);
      const std::string inner = path.empty() ? entry.key : path + "." + entry.key;
      const bool nullable = type.contains("anyOf") && type["anyOf"].back()["type"] == "null";
      if (entry.value.IsNull() && schema.contains("x-keeps-nulls")) {
        map.push_back({entry.key, nullptr});
        continue;
      }
      if (entry.value.IsNull() && !nullable) {
        // Left out, an option has its default. A variable or an expectation has none.
        const bool is_variable = path.ends_with("env");
        if (!is_variable && (!path.starts_with("expect") || type.value("type", "") == "object")) {
          continue;
        }
        fail(entry.line, R"({} has no value. Write "" for empty text, and quote text with a #.)",
             inner);
      }
      document_.lines[inner] = entry.line;
      try {
        // The keys are distinct, and the map's own insertion would search them all.
        map.push_back({entry.key, read(entry.value, type, inner, entry.line)});
      } catch (const BadValue& error) {
        if (job_depth_ == 0) throw;
        document_.errors_for_job.push_back(error.problem());
      }
    }
    job_depth_ -= for_job ? 1 : 0;
    Json result(std::move(map));
    check_together(result, schema, path, line);
    return result;
  }

  void check_together(const Json& map, const Json& schema, const std::string& path, int line) {
    for (const Json& key : schema.value("required", Json::array())) {
      if (!map.contains(key)) fail(line, "{} needs the key {}.", path, key.dump());
    }
    if (!schema.contains("properties")) return;
    for (const auto& [key, value] : map.items()) {
      const Json& type = schema["properties"][key];
      if (!type.contains("x-only-with")) continue;
      const auto selector = type["x-only-with"]["key"].get<std::string>();
      const auto allowed = type["x-only-with"]["values"].get<std::vector<std::string>>();
      const std::string chosen =
          map.value(selector, schema["properties"][selector].value("default", ""));
      if (chosen.empty() || std::ranges::count(allowed, chosen) > 0) continue;
      document_.refuse(path + "." + key,
                       fmt::format("{}.{} goes with {}: {}, but that is {} here.", path, key,
                                   selector, fmt::join(allowed, " or "), chosen));
    }
  }

  Json read_list(const YAML::Node& node, const Json& schema, const std::string& path, int line) {
    const size_t least = schema.value("minItems", size_t{0});
    const size_t most = schema.value("maxItems", SIZE_MAX);
    if (node.size() < least || node.size() > most) {
      fail<BadValue>(line, "{} has {} items, but must have {}.", path, node.size(),
                     least == most ? fmt::to_string(most) : fmt::format("{} to {}", least, most));
    }
    Json list = Json::array();
    for (const YAML::Node& item : node) {
      const std::string inner = fmt::format("{}[{}]", path, list.size());
      const int item_line = item.IsNull() ? line : line_of(item);
      if (!item.IsScalar()) document_.lines[inner] = item_line;
      list.push_back(read(item, schema["items"], inner, item_line));
    }
    return list;
  }

  Document& document_;
  int64_t values_ = 0;
  int job_depth_ = 0;
};

std::vector<YAML::Node> load(const std::string& text, const std::string& file) {
  // Parsing that many values would take seconds.
  const auto opens_value = [](char each) {
    return each == ',' || each == '\n' || each == '[' || each == '{';
  };
  if (std::ranges::count_if(text, opens_value) > kMaxScenarioValues) {
    throw ScenarioError(
        file, 0,
        fmt::format("has more than {} lines, commas and brackets, the limit.", kMaxScenarioValues));
  }
  try {
    std::vector<YAML::Node> documents;
    for (const YAML::Node& document : YAML::LoadAll(launchers::join_surrogates(text))) {
      if (!document.IsNull()) documents.push_back(document);
    }
    return documents;
  } catch (const YAML::DeepRecursion& error) {
    throw ScenarioError(file, error.mark.line + 1,
                        fmt::format("lists and maps nest more than {} deep.", error.depth()));
  } catch (const YAML::Exception& error) {
    const int line = error.mark.line + 1;
    const char* hidden = launchers::invisible_cause(text, line, /*is_yaml=*/true);
    throw ScenarioError(file, line, fmt::format("broken YAML: {}.{}", error.msg, hidden));
  }
}

bool is_kubernetes_object(const YAML::Node& document) {
  return document.IsMap() && document["apiVersion"] && document["kind"];
}

}  // namespace

int Document::line_of(std::string path) const {
  while (!path.empty() && !lines.contains(path)) {
    const size_t last = path.find_last_of(".[");
    path.resize(last == std::string::npos ? 0 : last);
  }
  return path.empty() ? 1 : lines.at(path);
}

void Document::refuse(const std::string& path, const std::string& problem) const {
  throw ScenarioError(file, line_of(path), problem);
}

std::string read_text(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxScenarioBytes + 1, '\0');
  if (file) file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad()) {
    throw ScenarioError(path.string(), 0, fmt::format("cannot be read: {}.", std::strerror(errno)));
  }
  text.resize(file.gcount());
  return text;
}

Document read_document(const std::string& text, const std::string& file, const Json& schema) {
  constexpr const char* kIsJobFile = "is a job file, and no scenario. Give it to `lockstep check`.";
  if (text.starts_with("#!") && text.find("\n#SBATCH") != std::string::npos)
    throw ScenarioError(file, 0, kIsJobFile);
  const std::vector<YAML::Node> documents = load(text, file);
  if (std::ranges::any_of(documents, is_kubernetes_object))
    throw ScenarioError(file, 0, kIsJobFile);
  if (documents.size() > 1) {
    throw ScenarioError(file, documents[1].Mark().line + 1,
                        "a second YAML document starts here. Give each scenario its own file.");
  }
  Document document{.file = file};
  if (documents.empty()) return document;
  const YAML::Node& root = documents.front();
  // A newer format may have keys that this one lacks, which would hide the real cause.
  if (const YAML::Node version = root.IsMap() ? root["version"] : YAML::Node();
      version && version.as<int64_t>(0) > kScenarioVersion) {
    throw ScenarioError(
        file, version.Mark().line + 1,
        fmt::format("the file has format version {}, and this Lockstep reads up to {}.",
                    version.Scalar(), kScenarioVersion));
  }
  document.root = Reader(document).read(root, schema, "", root.Mark().line + 1);
  return document;
}

bool is_manifest(const std::string& text) {
  try {
    return std::ranges::any_of(load(text, ""), is_kubernetes_object);
  } catch (const ScenarioError&) {
    return false;  // Reading it as a scenario will say what is wrong.
  }
}

}  // namespace lockstep::test::internal

// A value in a Kubernetes manifest, read as strictly as the API server reads it.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include <fmt/ranges.h>
#include <yaml-cpp/yaml.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {

/// A node that may be absent. Only what is asked for is visited, so aliases are never expanded.
class Field {
 public:
  Field(std::optional<YAML::Node> node, std::string name)
      : node_(std::move(node)), name_(std::move(name)) {}

  explicit operator bool() const { return node_ && !node_->IsNull(); }
  int line() const { return node_ ? node_->Mark().line + 1 : 0; }
  bool is_map() const { return node_ && node_->IsMap(); }

  Field operator[](const std::string& key) const {
    if (!*this) return {std::nullopt, key};
    if (!is_map()) refuse(line(), "{} must be a map of keys and values.", name_);
    int merges_left = 64;
    return {find(*node_, key, merges_left), key};
  }

  std::vector<Field> items() const {
    constexpr size_t kMaxItems = 1024;
    if (!*this) return {};
    if (!node_->IsSequence()) refuse(line(), "{} must be a list.", name_);
    if (node_->size() > kMaxItems)
      cannot_tell(line(), "{} has more than {} items.", name_, kMaxItems);
    std::vector<Field> fields;
    for (const YAML::Node& item : *node_) fields.emplace_back(item, "An item of " + name_);
    return fields;
  }

  /// The keys whose values are text, each with its value.
  std::vector<std::pair<std::string, Field>> texts() const {
    std::vector<std::pair<std::string, Field>> found;
    if (!is_map()) return found;
    for (const auto& entry : *node_) {
      if (entry.second.IsScalar())
        found.emplace_back(entry.first.Scalar(), Field(entry.second, name_));
    }
    return found;
  }

  std::vector<std::pair<std::string, int>> keys() const {
    std::vector<std::pair<std::string, int>> found;
    if (!is_map()) return found;
    for (const auto& entry : *node_)
      found.emplace_back(entry.first.Scalar(), entry.first.Mark().line + 1);
    return found;
  }

  /// For a map in which a mistyped key would silently change the job.
  void allow_only(std::initializer_list<std::string_view> known) const {
    for (const auto& [key, key_line] : keys()) {
      if (key == "<<" || std::ranges::count(known, key) > 0) continue;
      refuse(key_line, "Kubernetes does not know the key \"{}\" in {}, which takes {}.", key, name_,
             fmt::join(known, ", "));
    }
  }

  std::string text(const std::string& otherwise = "") const {
    if (!*this) return otherwise;
    if (!node_->IsScalar()) {
      refuse(line(), "{} must be a single value.", name_);
    }
    return node_->Scalar();
  }

  int number(int otherwise) const {
    if (!*this) return otherwise;
    const auto value = lockstep::internal::parse_integer(text());
    if (value > kMaxProcesses)
      cannot_tell(line(), "{} is above the limit of {}.", name_, kMaxProcesses);
    if (!value || *value < 0) {
      refuse(line(), "{} must be a whole number, but is \"{}\".", name_, text());
    }
    return *value;
  }

 private:
  static std::optional<YAML::Node> find(const YAML::Node& map, const std::string& key,
                                        int& merges_left) {
    if (--merges_left < 0) cannot_tell(map.Mark().line + 1, "A map merges more than 64 others.");
    std::unordered_set<std::string_view> seen;
    seen.reserve(map.size());
    std::optional<YAML::Node> found;
    std::vector<YAML::Node> merged;
    for (const auto& entry : map) {
      const std::string& name = entry.first.Scalar();
      const int line = entry.first.Mark().line + 1;
      if (!seen.insert(name).second) refuse(line, "The key \"{}\" appears twice. Keep one.", name);
      if (name == key) {
        found.emplace(entry.second);
      } else if (name.size() == key.size() &&
                 lockstep::internal::lower_case(name) == lockstep::internal::lower_case(key)) {
        refuse(line, "Kubernetes does not know the key \"{}\". Write {}.", name, key);
      } else if (name == "<<" && entry.second.IsSequence()) {
        for (const YAML::Node& item : entry.second) merged.push_back(item);
      } else if (name == "<<") {
        merged.push_back(entry.second);
      }
    }
    if (found) return found;
    for (const YAML::Node& other : merged) {
      if (!other.IsMap()) continue;
      if (auto inherited = find(other, key, merges_left)) return inherited;
    }
    return std::nullopt;
  }

  std::optional<YAML::Node> node_;
  std::string name_;
};

}  // namespace lockstep::test::launchers

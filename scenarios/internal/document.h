// A YAML file that has been checked against a schema, as plain JSON values.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "lockstep/scenarios/internal/schema.h"

namespace lockstep::test::internal {

inline constexpr int64_t kMaxScenarioBytes = 4 << 20;
/// With every alias expanded.
inline constexpr int64_t kMaxScenarioValues = 1'000'000;

/// Quoted numbers have become numbers, keywords lower case, sizes bytes and durations seconds. Keys
/// without a value are left out, unless null means something there.
struct Document {
  std::string file;
  Json root = Json::object();
  /// Of each key and each map in a list, by a path such as "events[0].step".
  std::map<std::string, int> lines;
  /// Bad values in sections that are "x-checked-by-job".
  std::vector<std::string> errors_for_job;
  /// Otherwise it is for an estimate, and its model and data may have any size.
  bool holds_values = true;

  std::filesystem::path beside(const std::string& relative) const {
    return std::filesystem::path(file).parent_path() / relative;
  }
  /// That of the nearest enclosing value, if `path` has none.
  int line_of(std::string path) const;
  /// Throws ScenarioError with the file and the line.
  [[noreturn]] void refuse(const std::string& path, const std::string& problem) const;
};

/// At most one byte past kMaxScenarioBytes, which is enough to refuse it. Throws ScenarioError.
std::string read_text(const std::filesystem::path& path);

/// Throws ScenarioError.
Document read_document(const std::string& text, const std::string& file, const Json& schema);

/// Whether this is a Kubernetes object, which may well lie beside the scenario that names it.
bool is_manifest(const std::string& text);

}  // namespace lockstep::test::internal

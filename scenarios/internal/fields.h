// Copies what a section of a scenario states over the defaults of an options struct.
#pragma once

#include <optional>

#include "lockstep/scenarios/internal/schema.h"

namespace lockstep::test::internal {

/// Empty if it is absent.
inline const Json& section(const Json& parent, const char* key) {
  static const Json nothing = Json::object();
  return parent.contains(key) ? parent[key] : nothing;
}

template <typename T>
void take(const Json& from, const char* key, T& field) {
  if (from.contains(key)) field = from[key].get<T>();
}

template <typename T>
void take(const Json& from, const char* key, std::optional<T>& field) {
  if (!from.contains(key)) return;
  field = from[key].is_null() ? std::optional<T>() : from[key].get<T>();
}

/// For a keyword that chooses between a default and one other value.
template <typename T>
void take_if(const Json& from, const char* key, const char* word, T& field, T value) {
  if (from.value(key, "") == word) field = value;
}

}  // namespace lockstep::test::internal

#include "lockstep/framework/state/state.h"

#include <ATen/core/jit_type.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep {
namespace {

c10::impl::GenericDict as_dictionary(const c10::IValue& value, const std::string& what) {
  if (!value.isGenericDict()) {
    throw CheckpointError(
        fmt::format("Expected a dictionary for {}, but found {}.", what, value.tagKind()));
  }
  return value.toGenericDict();
}

}  // namespace

State::State() : entries_(c10::AnyType::get(), c10::AnyType::get()), what_("the saved state") {}

State::State(const c10::IValue& value, std::string what)
    : entries_(as_dictionary(value, what)), what_(std::move(what)) {}

void State::set(const std::string& key, c10::IValue value) {
  entries_.insert_or_assign(key, std::move(value));
}

std::vector<std::string> State::keys() const {
  std::vector<std::string> keys;
  for (const auto& entry : entries_) {
    if (entry.key().isString()) keys.push_back(entry.key().toStringRef());
  }
  return keys;
}

c10::IValue State::at(const std::string& key) const {
  const auto found = entries_.find(key);
  if (found == entries_.end()) {
    throw CheckpointError(fmt::format("There is no \"{}\" in {}.", key, what_));
  }
  return found->value();
}

void State::require(bool holds, const std::string& key, std::string_view expected) const {
  if (holds) return;
  throw CheckpointError(fmt::format("Expected {} for \"{}\" in {}.", expected, key, what_));
}

}  // namespace lockstep

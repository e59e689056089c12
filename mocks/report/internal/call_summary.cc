#include "lockstep/mocks/report/internal/call_summary.h"

#include <algorithm>
#include <array>
#include <vector>

#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::test::internal {

std::string_view to_string(Operation operation) {
  constexpr std::array<std::string_view, 11> kNames = {
      "broadcast",      "all_reduce", "reduce",  "all_gather", "gather", "scatter",
      "reduce_scatter", "all_to_all", "barrier", "send",       "recv"};
  return kNames.at(static_cast<size_t>(operation));
}

namespace {

// Backends move only elements. So a scalar may meet a tensor of one, and a flat tensor any other of
// its size, but [2,3] against [3,2] is a mistake.
bool shapes_fit(c10::DimVector one, c10::DimVector other) {
  for (c10::DimVector* shape : {&one, &other})
    shape->erase(std::remove(shape->begin(), shape->end(), 1), shape->end());
  return one == other || (std::min(one.size(), other.size()) == 1 &&
                          c10::multiply_integers(one) == c10::multiply_integers(other));
}

}  // namespace

std::string_view disagreement(const CallSummary& one, const CallSummary& other, bool same_shape) {
  if (one.operation != other.operation && !is_transfer(one.operation)) return "operation";
  if (one.purpose != other.purpose) return "purpose";
  if (one.dtype != other.dtype) return "dtype";
  if (same_shape && one.shape != other.shape && !shapes_fit(one.shape, other.shape)) return "shape";
  if (one.reduce_operator != other.reduce_operator) return "reduce operator";
  if (one.root != other.root && !is_transfer(one.operation)) return "root";
  return {};
}

std::string describe_call(const CallSummary& call) {
  std::string text(to_string(call.operation));
  if (call.operation == Operation::kSend) {
    text += fmt::format(" to rank {}", call.root);
  } else if (call.operation == Operation::kRecv) {
    text += call.root < 0 ? " from any rank" : fmt::format(" from rank {}", call.root);
  } else {
    text += fmt::format(" #{}", call.sequence);
  }
  if (call.group != 0) text += fmt::format(" of group {}", call.group);
  std::vector<std::string> notes;
  if (!call.purpose.empty()) notes.push_back(call.purpose);
  if (call.step >= 0) notes.push_back(fmt::format("step {}", call.step));
  return notes.empty() ? text : fmt::format("{} ({})", text, fmt::join(notes, ", "));
}

std::string describe_arguments(const CallSummary& call) {
  if (call.operation == Operation::kBarrier) return "no data";
  std::string text = fmt::format("{}[{}]", describe_dtype(call.dtype), fmt::join(call.shape, ","));
  if (!call.reduce_operator.empty() && call.reduce_operator != "SUM") {
    text += fmt::format(" {}", call.reduce_operator);
  }
  if (call.root >= 0 && !is_transfer(call.operation)) text += fmt::format(" root {}", call.root);
  return text;
}

bool is_lockstep_source(const std::filesystem::path& file) {
  // A source is named from the root that this one is named from, or else as it was included.
  static const std::string kRoot = [] {
    const std::string own = std::filesystem::path(__FILE__).lexically_normal();
    return own.substr(0, own.rfind("mocks/report/"));
  }();
  const std::string name = file.lexically_normal();
  if (name.ends_with("_test.cc") || !(name.ends_with(".cc") || name.ends_with(".h"))) return false;
  return std::ranges::any_of(std::array{"framework/", "mocks/", "scenarios/", "testing/"},
                             [&](const std::string& layer) {
                               return name.starts_with(kRoot + layer) ||
                                      name.find("/lockstep/" + layer) != std::string::npos;
                             });
}

std::string describe_site(const CallSummary& call) {
  return call.site.line != 0 ? describe_site(call.site) : call.caller;
}

std::string describe_site(const CallSite& site) {
  if (site.line == 0 || is_lockstep_source(site.file)) return {};
  return fmt::format("{}:{}", std::filesystem::path(site.file).filename().string(), site.line);
}

std::string describe_dtype(c10::ScalarType dtype) {
  if (dtype == c10::ScalarType::Undefined) return "unknown";
  return std::string(c10::getDtypeNames(dtype).first);
}

}  // namespace lockstep::test::internal

#include "lockstep/mocks/internal/rank/caller.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <mutex>
#include <regex>

#include <fmt/format.h>
#include <torch/csrc/profiler/unwind/unwind.h>

#include "lockstep/mocks/report/internal/call_summary.h"

namespace lockstep::test::internal {
namespace {

namespace unwind = torch::unwind;

/// "ns::train" from "int ns::train<float>(int) const".
std::string plain_name(std::string signature) {
  static const std::regex kInnermost(R"(\(anonymous namespace\)::|<[^<>]*>|\([^()]*\)( const)?)");
  for (size_t size = 0; std::exchange(size, signature.size()) != signature.size();) {
    signature = std::regex_replace(signature, kInnermost, "");
  }
  // A compiler's clone of a function, and a lambda in it, go by its name.
  for (const char* tail : {" [clone", "::$_", "::{lambda"}) {
    signature.resize(std::min(signature.find(tail), signature.size()));
  }
  return signature.substr(signature.rfind(' ') + 1);
}

std::string without_line(std::string_view place) {
  return fmt::format("in {} (compile with -g for its line)", place);
}

/// Nothing for a frame of LibTorch, the standard library, GoogleMock or Lockstep.
std::optional<std::string> describe_frame(const unwind::Frame& frame, const std::string& binary) {
  static const std::regex kHeaders("(^|/)(torch/(csrc|headeronly)|c10|ATen|c\\+\\+|gmock|gtest)/");
  static const std::regex kNamespaces("^(c10d?|at|torch|std|__gnu_cxx|testing|lockstep)::");
  if (frame.filename != binary && frame.lineno != 0) {
    if (std::regex_search(frame.filename, kHeaders) || is_lockstep_source(frame.filename))
      return {};
    return describe_site(CallSite{frame.filename.c_str(), static_cast<int>(frame.lineno)});
  }
  const std::string name = plain_name(frame.funcname);
  if (std::regex_search(name, kNamespaces)) return {};
  return without_line(name == "??" ? std::filesystem::path(binary).filename().string() : name);
}

std::string look_up(const std::vector<void*>& stack) {
  std::vector<void*> addresses;
  std::vector<std::string> binaries;
  for (void* address : stack) {
    // Reading LibTorch's symbols would take long, and show nothing that is wanted.
    static const std::regex kSkipped(R"(/lib(torch|c10|c\.|stdc\+\+)[^/]*$)");
    const auto binary = unwind::libraryFor(address);
    if (!binary || std::regex_search(binary->first, kSkipped)) continue;
    addresses.push_back(address);
    binaries.push_back(binary->first);
  }
  const std::vector<unwind::Frame> frames = unwind::symbolize(addresses, unwind::Mode::fast);
  for (size_t i = 0; i < frames.size(); ++i) {
    if (auto text = describe_frame(frames[i], binaries[i])) return std::move(*text);
  }
  return "";
}

}  // namespace

std::string describe_caller() {
  const auto stack = gpu_internal::take_stack();
  const std::string place = describe_stack(*stack);
  return place.empty() && !stack->addresses.empty() ? without_line("the program") : place;
}

std::string describe_stack(const gpu_internal::Stack& stack) {
  if (stack.addresses.empty()) return stack.place;
  static std::mutex mutex;
  static std::map<std::vector<void*>, std::string> known;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = known.try_emplace(stack.addresses);
  if (is_new) entry->second = look_up(stack.addresses);
  return entry->second;
}

}  // namespace lockstep::test::internal

#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "lockstep/framework/checkpoint/internal/saved.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/tools/run_command.h"
#include "lockstep/tools/weights_commands.h"

namespace lockstep::tools {
namespace {

using internal::counted;
using internal::Saved;
using internal::StoredTensor;
using Facts = nlohmann::ordered_json;

std::string kind_of(const Saved& saved) {
  switch (saved.format) {
    case Saved::Format::kSafetensors:
      return "safetensors file";
    case Saved::Format::kFolder:
      return "folder of weights";
    case Saved::Format::kSharded:
      return "sharded Lockstep checkpoint";
    case Saved::Format::kTorch:
      break;
  }
  if (saved.is_lockstep_checkpoint()) return "Lockstep checkpoint";
  return saved.contents.contains("pytorch-lightning_version") ? "Lightning checkpoint"
                                                              : "PyTorch file";
}

void add_contents(const Saved& saved, Facts& facts) {
  const State& contents = saved.contents;
  for (const char* key : {"epoch", "global_step"}) {
    const auto value = contents.contains(key) ? contents.get<c10::IValue>(key) : c10::IValue();
    if (value.isInt()) facts[key] = value.toInt();
  }
  if (saved.is_checkpoint()) facts["keys"] = contents.keys();
  if (!saved.is_lockstep_checkpoint()) return;
  if (contents.contains("loops")) facts["ranks"] = contents.get_list<State>("ranks").size();
  facts["optimizers"] = Facts::array();
  for (const State& optimizer : contents.get_list<State>(internal::kOptimizersKey)) {
    facts["optimizers"].push_back(optimizer.get<std::string>("type"));
  }
}

void add_weights(const internal::WeightsSource& weights, Facts& facts) {
  std::set<std::pair<const void*, int64_t>> seen;
  int64_t elements = 0;
  int64_t bytes = 0;
  Facts tensors = Facts::array();
  for (const std::string& name : weights.names()) {
    const StoredTensor& tensor = weights.at(name);
    tensors.push_back({{"name", name},
                       {"dtype", c10::getDtypeNames(tensor.dtype).first},
                       {"shape", tensor.shape}});
    if (tensor.pieces.empty()) continue;
    if (!seen.emplace(tensor.pieces[0].file.get(), tensor.pieces[0].offset).second) continue;
    elements += c10::multiply_integers(tensor.shape);
    bytes += tensor.bytes();
  }
  facts["elements"] = elements;
  facts["bytes"] = bytes;
  facts["tensors"] = tensors;
  for (const auto& [name, refusal] : weights.unreadable) facts["not_read"].push_back(name);
}

/// Reads every tensor, and notes the first problem of each file.
void add_verdict(const Saved& saved, Facts& facts) {
  std::map<std::filesystem::path, std::string> problems;
  bool has_checksums = true;
  const auto verify = [&](const StoredTensor& tensor) {
    for (const internal::Piece& piece : tensor.pieces) {
      std::string& problem = problems[piece.file->path()];
      has_checksums = has_checksums && piece.guard;
      try {
        if (piece.guard && problem.empty()) piece.file->verify(*piece.guard);
      } catch (const Error& error) {
        problem = error.what();
      }
    }
  };
  saved.stand_ins.for_each(verify);
  for (const std::string& name : saved.weights->names()) verify(saved.weights->at(name));
  facts["has_checksums"] = has_checksums;
  for (const auto& [file, problem] : problems) {
    if (!problem.empty()) facts["problems"].push_back(problem);
  }
}

/// A name from a file may hold anything.
std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 127; }, '?');
  return text;
}

void print_facts(const Facts& facts, bool lists_tensors, std::ostream& out) {
  const auto row = [&](std::string_view label, const std::string& text) {
    out << printable(fmt::format("  {:<12}{}", label, text)) << '\n';
  };
  if (facts.contains("kind")) {
    out << fmt::format("{}: {}\n", facts["path"].get<std::string>(),
                       facts["kind"].get<std::string>());
  }
  if (facts.contains("global_step")) {
    row("position", fmt::format("step {}{}", facts["global_step"].dump(),
                                facts.contains("epoch") ? ", epoch " + facts["epoch"].dump() : ""));
  }
  if (facts.contains("ranks")) row("saved by", counted(facts["ranks"], "rank"));
  if (facts.contains("tensors")) {
    std::set<std::string> dtypes;
    for (const Facts& tensor : facts["tensors"]) dtypes.insert(tensor["dtype"].get<std::string>());
    row("weights", fmt::format("{}, {}, {}: {}", counted(std::ssize(facts["tensors"]), "tensor"),
                               counted(facts["elements"], "element"),
                               counted(facts["bytes"], "byte"), fmt::join(dtypes, ", ")));
  }
  for (const auto& [key, label] :
       {std::pair{"not_read", "not read"}, {"optimizers", "optimizers"}, {"keys", "keys"}}) {
    const auto names = facts.value(key, std::vector<std::string>());
    if (!names.empty()) row(label, fmt::format("{}", fmt::join(names, ", ")));
  }
  for (const Facts& tensor : lists_tensors ? facts.value("tensors", Facts()) : Facts()) {
    out << printable(fmt::format("    {}  {}{}", tensor["name"].get<std::string>(),
                                 tensor["dtype"].get<std::string>(),
                                 tensor["shape"].get<std::vector<int64_t>>()))
        << '\n';
  }
  if (facts["whole"]) {
    out << (facts["has_checksums"] ? "It is whole: every checksum matches.\n"
                                   : "It is whole in length. It has no checksums.\n");
    return;
  }
  // What cannot be opened may be whole, and of another kind.
  out << (facts.contains("kind") ? "It is not whole.\n" : "It cannot be opened.\n");
  for (const Facts& problem : facts["problems"]) out << "  " << printable(problem) << '\n';
}

}  // namespace

int inspect_command(const InspectArguments& arguments, std::ostream& out) {
  Facts facts{{"path", arguments.path}, {"whole", false}, {"problems", Facts::array()}};
  try {
    const Saved saved = internal::open_saved(arguments.path);
    facts["kind"] = kind_of(saved);
    add_contents(saved, facts);
    add_weights(*saved.weights, facts);
    add_verdict(saved, facts);
  } catch (const CheckpointError& error) {
    facts["problems"].push_back(error.what());
  }
  facts["whole"] = facts["problems"].empty();
  if (arguments.json) {
    out << facts.dump(2, ' ', false, Facts::error_handler_t::replace) << '\n';
  } else {
    print_facts(facts, arguments.tensors, out);
  }
  return facts["whole"] ? kAsExpected : kNotAsExpected;
}

}  // namespace lockstep::tools

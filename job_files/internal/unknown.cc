#include "lockstep/job_files/internal/unknown.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/refusal.h"

namespace lockstep::test::launchers {
namespace {

// A mark is its kind, its origin, perhaps kNote and a note, and kEnd. A note is the name of a
// variable, or kCondition and a line.
constexpr char kUnknown = '\x01';
constexpr char kUnset = '\x02';
constexpr char kEnd = '\x03';
constexpr char kNote = '\x04';
constexpr char kCondition = ':';

std::string_view first_mark(std::string_view text) {
  const size_t start = text.find(has_unknown(text) ? kUnknown : kUnset);
  if (start == std::string_view::npos) return {};
  return text.substr(start, mark_length(text.substr(start)));
}

std::string_view note_in(std::string_view text) {
  std::string_view mark = first_mark(text);
  const size_t start = mark.find(mark.starts_with(kUnset) ? '$' : kNote);
  if (start == std::string_view::npos) return {};
  mark.remove_prefix(start + 1);
  return mark.substr(0, mark.find(kEnd));
}

std::string noted(std::string_view origin, std::string_view note) {
  std::string mark = kUnknown + shown(origin).substr(0, 120);
  if (!note.empty()) (mark += kNote) += note;
  return mark + kEnd;
}

}  // namespace

std::string unknown(std::string_view origin, std::string_view cause) {
  return noted(origin, note_in(cause));
}

std::string unset(std::string_view name) { return fmt::format("{}${}{}", kUnset, name, kEnd); }

std::string outcome_of(int condition) {
  return noted(fmt::format("the outcome of the condition on line {}", condition % kLinesPerFile),
               fmt::format("{}{}", kCondition, condition));
}

std::string unknown_gpus() { return noted("the number of a node's GPUs", "SLURM_GPUS_ON_NODE"); }

std::string held_by(std::string text, std::string_view variable) {
  if (is_mark(text) && has_unknown(text) && note_in(text).empty()) return noted(text, variable);
  return text;
}

size_t mark_length(std::string_view text) {
  if (!text.starts_with(kUnknown) && !text.starts_with(kUnset)) return 0;
  return std::min(text.find(kEnd), text.size() - 1) + 1;
}

bool is_mark(std::string_view text) { return !text.empty() && mark_length(text) == text.size(); }

bool has_unknown(std::string_view text) { return text.find(kUnknown) != std::string_view::npos; }

std::optional<std::string> doubt(std::string_view text) {
  const std::string_view mark = first_mark(text);
  if (mark.empty()) return std::nullopt;
  return mark.starts_with(kUnset)
             ? fmt::format("nothing here sets {}", shown(mark))
             : fmt::format("{} cannot be known without running the job", shown(mark));
}

std::string how_to_settle(std::string_view text) {
  const std::string_view name = note_in(text);
  if (name.empty() || name.starts_with(kCondition)) {
    return "Put the value in a variable, and give that with --set NAME=VALUE.";
  }
  if (lockstep::internal::parse_integer(name)) return "Give the script's arguments after --.";
  if (name == "SLURM_GPUS_ON_NODE" || name == "CUDA_VISIBLE_DEVICES" || name == "SLURM_JOB_GPUS") {
    return "Give a node's GPUs with --gpus-per-node N.";
  }
  return fmt::format("Give it with --set {}=VALUE{}.", name,
                     name.starts_with("SLURM_")
                         ? ", or give the sbatch option that sets it with --sbatch \"OPTIONS\""
                         : "");
}

std::optional<int> condition_in(std::string_view text) {
  const std::string_view note = note_in(text);
  if (!note.starts_with(kCondition)) return std::nullopt;
  return lockstep::internal::parse_integer(note.substr(1));
}

void require_known(std::string_view text, std::string_view subject, int line) {
  const auto reason = doubt(text);
  if (!reason) return;
  throw Refusal(line,
                fmt::format("{} decides the launch, but {}. {}", shown(subject), *reason,
                            how_to_settle(text)),
                Certainty::kUnknown, condition_in(text));
}

std::string with_unset_as_empty(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t plain = std::min(text.find(kUnset), text.size());
    result += text.substr(0, plain);
    text.remove_prefix(plain);
    text.remove_prefix(mark_length(text));
  }
  return result;
}

std::string shown(std::string_view text) {
  std::string result;
  bool in_note = false;
  for (const char c : text) {
    in_note = c == kNote || (in_note && c != kEnd);
    if (!in_note && c != kUnknown && c != kUnset && c != kEnd) result += c;
  }
  return result;
}

}  // namespace lockstep::test::launchers

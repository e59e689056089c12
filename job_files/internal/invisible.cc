#include "lockstep/job_files/internal/invisible.h"

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::launchers {

const char* invisible_cause(std::string_view text, int line, bool is_yaml) {
  const auto lines = lockstep::internal::split(text, '\n');
  if (line < 1 || line > std::ssize(lines)) return "";
  const std::string_view shown = lines[line - 1];
  if (!shown.empty() && shown.find('\r') < shown.size() - 1) {
    return " Lines end in a bare carriage return: save the file with UNIX line breaks.";
  }
  if (shown.find(kNoBreakSpace) != std::string_view::npos) {
    return " The line holds a no-break space: retype its blanks.";
  }
  if (!is_yaml) return "";
  // After a key it makes the line plain text, and the parser trips over the next.
  if (line > 1 && lines[line - 2].find(kNoBreakSpace) != std::string_view::npos) {
    return " The line before holds a no-break space: retype its blanks.";
  }
  if (shown.starts_with("```")) return " The line is a Markdown fence: remove it.";
  const bool tab = shown.find('\t') < shown.find_first_not_of(" \t");
  return tab ? " The line is indented with a tab: use spaces." : "";
}

}  // namespace lockstep::test::launchers

#include "lockstep/job_files/internal/placeholders.h"

#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/programs.h"
#include "lockstep/job_files/internal/shell/syntax.h"

namespace lockstep::test::launchers {

std::string placeholder_doubt(std::string_view text, int line, bool is_manifest) {
  constexpr const char* kFillIn = "This looks like a template. Fill in its placeholders first.";
  // A template's loops and conditions make the parser trip lines away from them.
  if (is_manifest &&
      (text.find("{{-") != std::string_view::npos || text.find("{%") != std::string_view::npos))
    return kFillIn;
  const auto lines = lockstep::internal::split(text, '\n');
  if (line < 1 || line > std::ssize(lines)) return "";
  const std::string_view refused = lines[line - 1].substr(0, 4096);
  for (size_t at = 0; (at = refused.find_first_of("$<{", at)) != std::string_view::npos; ++at) {
    const std::string_view rest = refused.substr(at + 1);
    if (refused[at] == '$') {
      at += rest.starts_with('{') ? 1 : 0;
      const std::string_view name = refused.substr(at + 1, name_length(refused.substr(at + 1)));
      // The operator's own variables are rather meant for a shell that is not there.
      if (is_manifest && !name.empty() && !name.starts_with("PET_") &&
          !is_among(name, "WORLD_SIZE RANK MASTER_ADDR MASTER_PORT")) {
        return fmt::format("If ${0} is a placeholder, give it with --set {0}=VALUE.", name);
      }
      continue;
    }
    const size_t end = rest.find_first_not_of(
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-. ");
    if (end > 0 && end != std::string_view::npos && rest[end] == (refused[at] == '<' ? '>' : '}'))
      return kFillIn;
  }
  return "";
}

}  // namespace lockstep::test::launchers

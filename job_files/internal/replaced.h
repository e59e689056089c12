// How the launchers' tests derive one input from another.
#pragma once

#include <string>

namespace lockstep::test {

inline std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
  return text;
}

}  // namespace lockstep::test

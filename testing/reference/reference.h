// Opens the recorded values in this folder, for the project's own tests.
#pragma once

#include <fstream>
#include <string>

#include <nlohmann/json.hpp>

namespace lockstep::test {

inline nlohmann::json read_reference(const std::string& name) {
  return nlohmann::json::parse(std::ifstream("testing/reference/" + name + ".json"));
}

}  // namespace lockstep::test

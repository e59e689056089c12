// Keeps the manual's code true: its C++ must stand in a file of this folder, which is compiled and
// run, and its YAML must be a scenario that passes.

#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>

#include <gtest/gtest.h>

#include "lockstep/scenarios/scenario.h"

namespace {

namespace fs = std::filesystem;

std::string contents(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

/// Each page's name, with a block of it in this language.
std::vector<std::pair<fs::path, std::string>> blocks(const std::string& language) {
  std::vector<fs::path> pages(fs::directory_iterator("docs"), {});
  pages.emplace_back("README.md");
  const std::string fence = "```" + language + "\n";
  std::vector<std::pair<fs::path, std::string>> found;
  for (const fs::path& page : pages) {
    const std::string text = contents(page);
    for (size_t start = 0; (start = text.find(fence, start)) != std::string::npos;) {
      start += fence.size();
      found.emplace_back(page, text.substr(start, text.find("```", start) - start));
    }
  }
  return found;
}

std::string bare(const std::string& code) {
  return std::regex_replace(code, std::regex(R"((//|#include|using namespace)[^\n]*|\s)"), "");
}

TEST(Docs, EachBlockOfCppIsInAnExample) {
  std::string examples;
  for (const auto& entry : fs::recursive_directory_iterator("examples")) {
    const fs::path& file = entry.path();
    if (file.extension() == ".cc" || file.extension() == ".h") examples += bare(contents(file));
  }
  ASSERT_FALSE(blocks("cpp").empty());
  for (const auto& [page, code] : blocks("cpp")) {
    EXPECT_NE(examples.find(bare(code)), std::string::npos) << page << " has\n" << code;
  }
}

TEST(Docs, TheTutorialShowsEachOfItsFilesWhole) {
  const std::string page = contents("docs/tutorial.md");
  for (const char* name : {"circle.h", "train.cc", "train_test.cc", "config.json", "job.sh"}) {
    const std::string file = contents(fs::path("examples/tutorial") / name);
    EXPECT_TRUE(!file.empty() && page.find("\n" + file + "```") != std::string::npos) << name;
  }
}

TEST(Docs, EachBlockOfYamlIsAScenarioThatPasses) {
  ASSERT_FALSE(blocks("yaml").empty());
  for (const auto& [page, text] : blocks("yaml")) {
    const auto result = lockstep::test::run_scenario(lockstep::test::parse_scenario(text, page));
    EXPECT_TRUE(result.passed()) << result;
  }
}

}  // namespace

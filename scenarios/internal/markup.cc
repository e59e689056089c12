#include "lockstep/scenarios/internal/markup.h"

#include <string_view>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace lockstep::test::internal {

namespace {

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 14px/1.4 system-ui, sans-serif; color: #1f2430; background: #fff;
  max-width: 1100px; margin: 20px auto; padding: 0 20px; overflow-wrap: anywhere }
section + section, nav + section { border-top: 1px solid #d5d9e0; margin-top: 28px; padding-top: 20px }
h1 { font-size: 20px; margin: 0 } h2 { font-size: 16px; margin: 24px 0 0 }
h3 { font-size: 14px; margin: 16px 0 6px } p { margin: 4px 0 }
small, .facts, .legend { color: #5c6473; font-weight: normal; font-size: 12px }
pre { font-size: 12px; margin: 10px 0; padding: 10px 12px; white-space: pre-wrap;
  background: #f5f6f8; border-left: 4px solid var(--c) }
.good { --c: #1a7f4b } .bad { --c: #c62f3b } .warning { --c: #b97800 }
.badge { font-size: 13px; color: #fff; background: var(--c); padding: 2px 8px; border-radius: 4px;
  vertical-align: middle; white-space: nowrap }
.wide { overflow-x: auto }
.lanes { border-collapse: collapse; width: 100%; font-size: 12px }
.lanes th, .lanes td { padding: 5px 8px; text-align: left; white-space: nowrap; font-weight: normal;
  border-bottom: 1px solid #e6e8ec; border-left: 1px solid #e6e8ec }
.lanes th:first-child { border-left: 0; font-weight: bold }
.lanes td:not(.end) div { width: max-content; max-width: 56px; white-space: normal }
.lanes .end { width: 100%; min-width: 280px; white-space: normal }
.lanes .parted { border-left: 3px solid #c62f3b; background: #fdf3f4 }
.lanes th.parted { color: #c62f3b; font-weight: bold }
.call { display: inline-block; width: 7px; height: 16px; margin-right: 2px; border-radius: 2px;
  vertical-align: middle; background: var(--c); --c: #8a93a3 }
.all_reduce, .reduce { --c: #3566c4 } .broadcast, .scatter { --c: #a9b8d6 }
.all_gather, .gather { --c: #8a5cc9 } .reduce_scatter, .all_to_all { --c: #1d9a9a }
.barrier { --c: #2c3340 } .send { --c: #3f9b4f } .recv { --c: #9acb7a } .stall { --c: #e0a100 }
.open { margin-top: 2px } .open .call { background: none; box-shadow: inset 0 0 0 2px var(--c) }
mark { display: inline-block; font-size: 10px; background: #ffe9b3; padding: 0 3px; border-radius: 3px }
.legend span { margin-right: 14px }
.key { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 50%;
  background: var(--c) }
.c0 { --c: #17808a } .c1 { --c: #d4660b } .c2 { --c: #7a4fc0 } .c3 { --c: #5c8a1c }
.c4 { --c: #c23b86 } .c5 { --c: #3566c4 } .c6 { --c: #8a6238 } .c7 { --c: #4d5563 }
.idle { --c: #b4bac4 }
.nodes { display: flex; flex-wrap: wrap; gap: 8px }
.node { border: 1px solid #d5d9e0; border-radius: 6px; padding: 5px 5px 3px 8px; font-size: 12px }
.seat { display: inline-block; min-width: 46px; margin: 3px 3px 3px 0; padding: 2px 4px;
  border-radius: 4px; text-align: center; color: #fff; background: var(--c); font-size: 11px }
.seat small { display: block; color: inherit; font-size: 10px }
svg { width: 100% } svg text { font-size: 11px; fill: #5c6473 }
.axis { fill: none; stroke: #b4bac4 } .memory { fill: none; stroke: var(--c); stroke-width: 2; opacity: .8 }
</style>
)";

}  // namespace

std::string page_start(const std::string& title) {
  return fmt::format("{}<title>{}</title></head><body>\n", kHead, escaped(title));
}

std::string escaped(const std::string& text) {
  using nlohmann::json;
  constexpr std::string_view kReplacement = "\uFFFD";
  const auto valid = json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace))
                         .get<std::string>();
  std::string result;
  for (const char c : valid) {
    if (c == '\n' || c == '\t') {
      result += c;
    } else if (std::string_view("&<>\"'\r").find(c) != std::string_view::npos) {
      result += fmt::format("&#{};", static_cast<int>(c));
    } else if (static_cast<unsigned char>(c) < ' ') {
      result += kReplacement;
    } else {
      result += c;
      if (result.ends_with("\uFFFE") || result.ends_with("\uFFFF"))
        result.back() = kReplacement.back();
    }
  }
  return result;
}

}  // namespace lockstep::test::internal

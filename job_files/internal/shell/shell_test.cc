#include "lockstep/job_files/internal/shell/shell.h"

#include <cstdio>
#include <memory>
#include <random>

#include <gmock/gmock.h>

namespace lockstep::test::launchers {
namespace {

using ::testing::HasSubstr;
using ::testing::Optional;
using ::testing::ThrowsMessage;

std::string followed(std::string_view script) {
  Surroundings world;
  return Shell({}, "node0", world,
               [](const ShellCommand& command) { return unknown(command.words.front().text); })
      .run(script, 1);
}

/// What the real bash prints for one of this file's own scripts.
std::string run_in_bash(const std::string& script) {
  const std::string command = "bash <<'END_OF_SCRIPT'\n" + script + "\nEND_OF_SCRIPT\n";
  // NOLINTNEXTLINE(bugprone-command-processor): bash is the reference.
  const std::unique_ptr<FILE, int (*)(FILE*)> pipe(popen(command.c_str(), "r"), pclose);
  std::string output;
  for (int c = 0; pipe && (c = std::fgetc(pipe.get())) != EOF;) output += static_cast<char>(c);
  return output;
}

TEST(Shell, PrintsWhatBashPrints) {
  for (
      const char* script : {
          R"sh(a="x  y"; echo $a "$a" '$a' \$a "\$a" "it's" a#b # comment)sh",
          "echo one \\\n  two\\\nthree \"four \\\nfive\"",
          R"sh(echo ${u:-4} ${u-5} "${u:+6}" ${u:=7} $u ${#u})sh",
          R"sh(id=1234567; echo ${id: -4} ${id:1:2} ${id%67} ${id#12} $((10#${id: -4} + 10000)))sh",
          R"sh(g=a100:4; l=0,1,2; echo ${g##*:} ${g%%:*} ${l//,/ } ${l/,/-})sh",
          R"sh(n=(a "b c" d); n+=(e); echo ${n[1]} ${#n[@]} ${n[-1]} $n "${n[@]}" ${!n[@]})sh",
          R"sh(n=(a b c d); echo ${n[@]:1} ${n[@]:1:2}; n[1]=x; echo ${n[*]})sh",
          R"sh(n=($(printf '%s\n' n1 n2)); echo `echo ${n[0]}` "$(echo "$(echo ${n[1]})")")sh",
          R"sh(h=$(printf '%s\n' b a c); echo "$h" | head -n 1; echo "$h" | sort | tail -1; echo "$h" | wc -l)sh",
          R"sh(echo a.b c | cut -d. -f1; echo a b | awk '{print $2}'; echo 0,1 | tr ',' '\n' | sed -n 2p)sh",
          R"sh(echo 0,1,2 | awk -F, '{print NF}'; seq -s, 0 3; expr 10000 + $(echo -n 120089 | tail -c 4))sh",
          R"sh(if [ -z "$u" ] && [[ abc == a* ]]; then echo a; elif true; then echo b; else echo c; fi)sh",
          R"sh(n=2; [ $n -gt 2 ] && echo a || echo b; ! test $n = 3 && echo c; (( n > 1 )) && echo d)sh",
          R"sh(for i in {1..4}; do [ $i = 2 ] && continue; [ $i = 4 ] && break; echo $i; done)sh",
          R"sh(for ((i = 0; i < 3; i++)); do let s+=i; done; while [ $s -gt 0 ]; do echo $((s--)); done)sh",
          R"sh(case a100 in v*) echo 1;; a*|h*) echo 2;; *) echo 3;; esac)sh",
          R"sh(f() { echo $# $2; shift; echo "$@"; return; echo no; }; f a b c)sh",
          R"sh(a=1; f() { local a=2 b; b=3; echo $a $b; }; f; echo $a ${b:-none})sh",
          R"sh(set -- x y; echo $2 $#)sh",
          R"sh(a=1; (a=2); a=3 true; echo $a; eval "b=\$a"; echo $b; unset a; echo ${a:-gone})sh",
          R"sh(IFS=, read -ra g <<< "0,1"; echo ${#g[@]}; mapfile -t h < <(seq 3); echo ${h[2]})sh",
          "n=2; cat <<A; cat <<'B'\n\"$n\" '$((n + 1))' \\$n `echo x`\nA\n$n\nB",
          "cat <<-C\n\tin\n\tC",
          R"sh(seq 3 | while read -r n; do echo "n$n slots=4"; done | sed 's/slots/s/' | paste -sd,)sh",
          R"sh(printf '%s:%d\n' a 1 b 2 | awk -F: '{print $1 " slots=" $2, NF}' | sed -e 's/$/!/')sh",
          R"sh(echo -ne 'b\na\nb\n' | sort -u | grep -n b; echo 0,1,2 | grep -o , | wc -l)sh",
          R"sh(printf 'a\na\nb\n' | uniq | xargs; seq 12 | grep -vc 1; seq 4 | awk 'END {print NR}')sh",
          R"sh(dirname a/b/c; dirname c; basename a/b.sh; v=AbC; echo ${v,,} $'it\'s\tso')sh",
          R"sh(set -- -n 4 -v -g2 x; while getopts n:g:v o; do echo $o; [ $o = v ] || echo $OPTARG; done; shift $((OPTIND - 1)); echo $1)sh",
          R"sh(set -- --a 1 --b 2; while [ $# -gt 0 ]; do case $1 in --b) echo $2;; esac; shift 2; done)sh",
          R"sh(h=(a b); echo "$(IFS=,; echo "${h[*]}")"; l=0,1; o=$IFS; IFS=,; g=($l); IFS=$o; echo ${#g[@]} $l)sh",
          R"sh(set -- a b c; echo "${@:2}")sh",
          R"sh(declare -i n=2*3; n+=1; echo $n; n=n*2; echo $n; printf -v m '%d-%s' $n a; echo $m)sh",
          R"sh(f() { return $1; }; f 1 || echo a; f 0 && echo b; if f 2; then echo c; fi)sh",
          R"sh(echo $(case b in a) echo 1;; (b) echo 2;; esac) "$(echo case 3)" $(case=4; echo $case))sh",
          R"sh(big() { [ $1 -gt 2 ]; }; big 1 && echo a; big 3 && echo b)sh",
          "x=$(cat <<'E'\n) it's\nE\n); echo \"$x\" $(cat <<< a) # it's",
          "echo before\nexit\nnotes (that bash never reads",
          ": <<EOF\necho inside\nEOF\necho after; echo hidden >/dev/null; exit; echo never",
      }) {
    EXPECT_EQ(followed(script), run_in_bash(script)) << script;
  }
}

TEST(Shell, ExportsWhatBashExports) {
  const std::vector<std::string> commands = {
      "export",     "export -n",  "export -f",   "export --",  "readonly",
      "declare",    "declare -r", "declare -rx", "declare -x", "declare +x",
      "declare -g", "declare -p", "typeset -r",  "typeset -xr"};
  std::string script;
  for (const std::string before :
       {"export A=1", "A=1", "unset A", "set -a; A=1", "set -o allexport; A=1"}) {
    for (const std::string& command : commands) {
      for (const std::string word : {"A", "A=2", R"("A=2")"}) {
        const std::string line = fmt::format("{} {} >/dev/null 2>&1", command, word);
        const std::string label = fmt::format("echo '{}; {} {}'", before, command, word);
        script += fmt::format("({}; {}; {}; printenv A)\n", label, before, line);
        script += fmt::format("({} in f; {}; f() {{ {}; }}; f; printenv A)\n", label, before, line);
      }
    }
  }
  script +=
      "(export A=1; f() { local A=2; printenv A; local -r A; printenv A; }; f; printenv A)\n"
      "(declare -rx A=1; export A=2 2>/dev/null; unset A 2>/dev/null; printenv A)\n";
  Surroundings world;
  const auto printenv = [](const ShellCommand& command) {
    const Variables env = command.scope->environment();
    return env.contains("A") ? env.at("A") + "\n" : "";
  };
  EXPECT_EQ(Shell({}, "node0", world, printenv).run(script, 1), run_in_bash(script));
}

std::string random_expression(std::mt19937& random, int depth) {
  if (depth == 0) return random() % 4 == 0 ? "n" : std::to_string(random() % 20);
  const std::string left = random_expression(random, depth - 1);
  const std::vector<std::string> symbols = {"+", "-", "*", "<", ">=", "==", "!=", "&&", "||"};
  switch (random() % 6) {
    case 0:
      return "(" + left + ")";
    case 1:
      return fmt::format("{} {} {}", left, random() % 2 == 0 ? '/' : '%', 1 + random() % 9);
    case 2:
      return fmt::format("({} ? -{} : 3)", left, random() % 9);
    default:
      const std::string& symbol = symbols[random() % symbols.size()];
      return fmt::format("{} {} {}", left, symbol, random_expression(random, depth - 1));
  }
}

TEST(Shell, AnyArithmeticAgreesWithBash) {
  std::mt19937 random(1);
  std::string script = "n=7\n";
  for (int i = 0; i < 400; ++i) {
    script += fmt::format("echo '{0}' = $(( {0} ))\n", random_expression(random, 1 + i % 3));
  }
  EXPECT_EQ(followed(script), run_in_bash(script));
}

TEST(Shell, WhatWasNotRunStaysUnknownThroughLaterSteps) {
  EXPECT_THAT(doubt(followed("n=$(cat count); m=$((n * 2)); echo ${m}0")),
              Optional(HasSubstr("$(cat count)")));
  EXPECT_THAT(doubt(followed("if [ -f x ]; then n=1; else n=2; fi; echo $n")),
              Optional(HasSubstr("condition on line 1")));
}

TEST(Shell, WhatDependsOnTheSiteIsNotDecided) {
  for (const std::string script :
       {"command -v box || n=2", "which box && n=2", "./probe || n=2", "./probe || export n=2",
        "f() { [ -d x ] && return 0; return 1; }; f || n=2",
        "case $HOSTNAME in big*) n=2;; *) n=3;; esac", "[[ $HOSTNAME == *big* ]] && n=2",
        "declare -A g=([a]=1 [b]=2); n=${g[b]}"}) {
    EXPECT_TRUE(has_unknown(followed("n=1; { " + script + "; } >/dev/null; echo $n"))) << script;
  }
  EXPECT_EQ(followed("cd x >/dev/null && n=2; [ $HOSTNAME = node0 ] && echo $n"), "2\n");
}

TEST(Shell, BranchesThatAgreeOrExitLeaveAValueKnown) {
  EXPECT_EQ(followed("if [ -f x ]; then n=1; else n=1; fi; echo $n"), "1\n");
  EXPECT_EQ(followed("n=1; if [ ! -d x ]; then n=2; exit 1; fi; echo $n"), "1\n");
}

TEST(Shell, ReadsBackTheFilesThatItWrote) {
  EXPECT_EQ(followed("for h in a b; do echo $h; done > hosts; echo c >> ./hosts\n"
                     "sed -i 's/$/ 4/' hosts; wc -l < hosts; tail -n 1 $PWD/hosts"),
            "3\nc 4\n");
  EXPECT_EQ(followed("echo 'n=$1' > set.sh; . set.sh 5; echo $n"), "5\n");
  EXPECT_TRUE(has_unknown(followed("echo a > hosts; [ -d x ] && echo b >> hosts; wc -l < hosts")));
}

TEST(Shell, BrokenAndEndlessScriptsAreRefused) {
  for (const auto& [script, cause] : std::vector<std::pair<std::string, std::string>>{
           {"echo \"open", "never closed"},
           {"if true; then echo", "no \"fi\""},
           {"f() { f; }; f", "recurses too deeply"},
           {"a=x; while true; do a=$a$a; done", "too much work"},
           {"for i in {1..999999999}; do :; done", "too much work"},
           {std::string(5000, '{') + " " + std::string(5000, '('), "syntax error"}}) {
    EXPECT_THAT([&] { followed(script); }, ThrowsMessage<Refusal>(HasSubstr(cause)));
  }
}

TEST(Shell, AnyJumbleIsFollowedOrRefused) {
  const std::vector<std::string> pieces = {
      "$",   "(",     ")",  "{", "}", "[",    "]",    "\"",      "'",     "`",
      "\\",  "\n",    " ",  ";", "a", "a=",   "$a",   "${",      "$((",   "))",
      "if ", "then ", "fi", "|", "&", "<<",   ":",    "#",       "echo ", "for a in ",
      "do ", "done",  "1",  "-", "@", "seq ", "awk ", "sed -n ", "[[ ",   "read "};
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string script;
    for (auto n = 1 + random() % 9; n > 0; --n) script += pieces[random() % pieces.size()];
    try {
      followed(script);
      ++accepted;
    } catch (const Refusal& refusal) {
      ASSERT_GE(refusal.line(), 1) << script;
    } catch (const std::exception& error) {
      FAIL() << script << ": " << error.what();
    }
  }
  EXPECT_GT(accepted, 1000);
}

}  // namespace
}  // namespace lockstep::test::launchers

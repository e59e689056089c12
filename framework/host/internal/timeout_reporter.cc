#include "lockstep/framework/host/internal/timeout_reporter.h"

#include <map>
#include <sstream>

#include <fmt/format.h>

#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep::internal {
namespace {

// A line for each rank and standstill: the rank, and where it is. A rank's last line counts.
constexpr const char* kLines = "positions";
// Counts the collectives that were about to time out, on any rank.
constexpr const char* kAlarms = "alarms";

double in_seconds(std::chrono::milliseconds time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace

TimeoutReporter::TimeoutReporter(c10d::Store& store, int rank, int world_size,
                                 std::chrono::milliseconds timeout)
    : store_(store.clone()),
      rank_(rank),
      world_size_(world_size),
      timeout_(timeout),
      recorder_(rank),
      thread_([this](const std::stop_token& stop) { keep_watch(stop); }) {}

void TimeoutReporter::note_failure() {
  const int64_t calls_started = calls_.standing().calls_started;
  failed_at_ = calls_started;
  recorder_.dump(calls_started);
  advise_once();
}

bool TimeoutReporter::await_nccl() {
  using namespace std::chrono_literals;
  const auto deadline = Clock::now() + std::min<std::chrono::milliseconds>(timeout_, 5s);
  while (calls_.standing().unfinished_on_nccl) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(10ms);
  }
  return true;
}

void TimeoutReporter::keep_watch(const std::stop_token& stop) {
  std::mutex mutex;
  std::condition_variable_any timer;
  std::unique_lock lock(mutex);
  const Clock::duration tick = Clock::duration(timeout_) / 40;
  while (!timer.wait_for(lock, stop, tick, [&] { return stop.stop_requested(); })) {
    look(calls_.standing());
  }
}

void TimeoutReporter::look(const CallLog::Standing& standing) {
  const CallLog::Call& call = standing.call;
  const auto still_for = Clock::now() - call.since;
  if (still_for <= timeout_ / 2) return;
  if (std::exchange(published_, call.id) != call.id) {
    const std::string line = fmt::format("{} reached {}\n", rank_, call.describe());
    with_store([&] { store_->append(kLines, {line.begin(), line.end()}); });
  }
  // At the timeout itself the job ends, so this is the last chance to speak.
  const bool overdue = standing.unfinished && still_for > timeout_ * 9 / 10 &&
                       std::exchange(overdue_, call.id) != call.id;
  bool alarmed = overdue;
  with_store([&] {
    const int64_t alarms = store_->add(kAlarms, overdue ? 1 : 0);
    alarmed |= std::exchange(alarms_heard_, alarms) != alarms;
    if (overdue) print_table();
  });
  if (alarmed) recorder_.dump(standing.calls_started);
  if (overdue && !store_) advise_once();
  if (standing.inside_nccl_since < Clock::now() - timeout_ * 11 / 10) give_up(standing);
}

void TimeoutReporter::with_store(const std::function<void()>& action) try {
  if (store_) action();
} catch (const c10::Error&) {
  store_.reset();
}

void TimeoutReporter::print_table() {
  const std::string lines = store_->get_to_str(kLines);
  if (store_->add(fmt::format("{}/printed/{}", kLines, lines.size()), 1) > 1) return;
  std::vector<std::string> places(world_size_,
                                  " gave no word: it is dead, cut off or still moving");
  std::istringstream in(lines);
  for (int rank = 0; in >> rank;) std::getline(in, places.at(rank));
  std::map<std::string, std::vector<int>> ranks_by_place;
  for (int rank = 0; rank < world_size_; ++rank) ranks_by_place[places[rank]].push_back(rank);

  std::string table =
      fmt::format("lockstep: a collective is about to time out, with a timeout of {} s\n",
                  in_seconds(timeout_));
  for (int rank = 0; rank < world_size_; ++rank) {
    const std::vector<int>& alike = ranks_by_place[places[rank]];
    if (alike.front() == rank) table += fmt::format("  {}{}\n", format_ranks(alike), places[rank]);
  }
  advised_ = true;
  fmt::print(stderr, "{}{}", table, recorder_.advice());
}

void TimeoutReporter::advise_once() {
  if (!advised_.exchange(true)) fmt::print(stderr, "{}", recorder_.advice());
}

// NCCL makes a communicator inside its first call, and nothing in NCCL or PyTorch times that.
void TimeoutReporter::give_up(const CallLog::Standing& standing) {
  fmt::print(stderr,
             "lockstep: rank {} gives up in {}, where NCCL has not connected within {} s. Either a "
             "rank never made its first call on the group, or the nodes cannot reach each other: "
             "see NCCL_DEBUG=INFO, and set NCCL_SOCKET_IFNAME.\n",
             rank_, standing.call.describe(), in_seconds(timeout_));
  advise_once();
  exit_at_once(EXIT_FAILURE);
}

}  // namespace lockstep::internal

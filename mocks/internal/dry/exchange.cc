#include "lockstep/mocks/internal/dry/exchange.h"

#include <ranges>
#include <set>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::test::internal {
namespace {

using Given = std::map<int, at::Tensor>;

const at::Tensor& given_by(const Given& given, int rank) {
  const auto after = given.upper_bound(rank);
  return (after == given.begin() ? after : std::prev(after))->second;
}

at::Tensor reduced(const Given& given, int ranks, const c10d::ReduceOp& op) {
  const auto view = given | std::views::values;
  const at::Tensor all = at::stack(std::vector(view.begin(), view.end()));
  if (op == c10d::ReduceOp::MAX) return all.amax(0);
  if (op == c10d::ReduceOp::MIN) return all.amin(0);
  if (op != c10d::ReduceOp::SUM && op != c10d::ReduceOp::AVG) return {};
  return all.to(at::kDouble).mean(0) * (op == c10d::ReduceOp::SUM ? ranks : 1);
}

Exchange::RoundPtr join_transfer(Exchange::Group& group, int rank, const Call& call) {
  if (!std::ranges::binary_search(group.run, call.root)) {
    throw Error(fmt::format("Rank {} has a {} with a rank that is not run. Estimate it in full.",
                            group.world_ranks[rank], to_string(call.operation)));
  }
  const bool sends = call.operation == Operation::kSend;
  auto& [rounds, first] = group.in_transit[{sends ? rank : call.root, sends ? call.root : rank}];
  if (rounds.empty() || first == rank) {
    first = rank;
    return rounds.emplace_back(
        std::make_shared<Exchange::Round>(Exchange::Round{Operation::kSend, -1, {}, 1}));
  }
  Exchange::RoundPtr round = std::move(rounds.front());
  rounds.pop_front();
  return round;
}

Exchange::RoundPtr join_collective(Exchange::Group& group, int rank, const Call& call) {
  const int64_t number = group.calls_made[rank]++;
  Exchange::RoundPtr& open = group.open[number];
  if (!open) {
    open = std::make_shared<Exchange::Round>(
        Exchange::Round{call.operation, -1, {}, group.run.size()});
  }
  Exchange::RoundPtr round = open;
  if (round->given.size() + 1 == round->expected) group.open.erase(number);
  return round;
}

}  // namespace

Exchange::Group& Exchange::group(std::vector<int> world_ranks, int number) {
  const auto [entry, is_new] = groups_.try_emplace({world_ranks, number});
  Group& group = entry->second;
  if (!is_new) return group;
  group.id = next_id_++;
  group.world_ranks = std::move(world_ranks);
  std::set<int> nodes;
  for (int rank = 0; rank < std::ssize(group.world_ranks); ++rank) {
    nodes.insert(nodes.end(), node_of(group.world_ranks[rank]));
    if (std::ranges::binary_search(ranks_, group.world_ranks[rank])) group.run.push_back(rank);
  }
  group.nodes = static_cast<int>(nodes.size());
  return group;
}

int Exchange::pair_id(const Group& group, int one, int other) {
  const auto [entry, is_new] =
      pair_ids_.try_emplace({group.id, std::min(one, other), std::max(one, other)}, next_id_);
  next_id_ += is_new ? 1 : 0;
  return entry->second;
}

Exchange::RoundPtr Exchange::post(Group& group, int rank, const Call& call,
                                  const at::Tensor& values) {
  const bool transfers = is_transfer(call.operation);
  RoundPtr round =
      transfers ? join_transfer(group, rank, call) : join_collective(group, rank, call);
  const bool is_even =
      call.share().defined() && !call.is_uneven() && call.operation != Operation::kAllToAll;
  const int64_t elements = is_even ? call.share().numel() : 0;
  if (round->elements < 0) round->elements = elements;
  if (round->elements != elements || (!transfers && round->operation != call.operation)) {
    throw Error(fmt::format(
        "Rank {}'s {} of {} elements meets a {} of {}. `lockstep run` on a small model says why.",
        group.world_ranks[rank], to_string(call.operation), elements, to_string(round->operation),
        round->elements));
  }
  if (call.operation == Operation::kRecv) return round;
  round->given[rank] = values.defined() ? values.detach().clone() : values;
  if (round->given.size() < round->expected) return round;
  for (Task* task : std::exchange(round->waiting, {})) scheduler_.wake(*task);
  return round;
}

std::vector<at::Tensor> Exchange::finish(Round& round, const Group& group, const Call& call) {
  while (round.given.size() < round.expected) {
    round.waiting.push_back(Scheduler::current());
    scheduler_.block(Time::max());
    if (!scheduler_.check_alive()) return {};
  }
  if (call.outputs.empty()) return {};
  const Given& given = round.given;
  const auto ranks = static_cast<int>(group.world_ranks.size());
  if (call.operation == Operation::kBroadcast || call.operation == Operation::kRecv)
    return {given_by(given, call.root)};
  if (!std::ranges::all_of(given | std::views::values, &at::Tensor::defined)) return {};
  if (call.is_in_place()) return {reduced(given, ranks, call.reduce_operator)};
  if (call.operation != Operation::kAllGather && call.operation != Operation::kGather) return {};
  std::vector<at::Tensor> each(ranks);
  for (int other = 0; other < ranks; ++other) each[other] = given_by(given, other);
  return call.flat ? std::vector{at::stack(each)} : each;
}

}  // namespace lockstep::test::internal

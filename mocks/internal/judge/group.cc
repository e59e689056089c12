#include "lockstep/mocks/internal/judge/group.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/internal/judge/agreement.h"
#include "lockstep/mocks/internal/judge/judge.h"

namespace lockstep::test::internal {
namespace {

bool is_dead(const ProcessRecord& process) { return process.failure || process.killed_by_signal; }

}  // namespace

Group::Group(Judge& judge, int id, Rules rules, std::vector<ProcessRecord*> members)
    : judge_(judge),
      id_(id),
      rules_(rules),
      members_(std::move(members)),
      posted_(members_.size()),
      distinct_gpus_(members_.size(), -1) {}

std::shared_ptr<Group> Group::subgroup(const std::vector<int>& ranks, int rank, Rules rules) {
  auto& [made, taken] = subgroups_[ranks];
  const size_t occurrence = taken[rank]++;
  if (occurrence == made.size()) {
    std::vector<ProcessRecord*> members;
    members.reserve(ranks.size());
    for (const int each : ranks) members.push_back(members_[each]);
    made.push_back(judge_.make_group(rules, ranks.empty() ? members_ : members));
  }
  if (made[occurrence]->rules_ != rules) {
    throw MisconfigurationError("The members of a subgroup ask for different backends.");
  }
  return made[occurrence];
}

std::optional<Match> Group::post(const std::shared_ptr<Request>& request) {
  const bool on_gpu = rules_ == Rules::kNccl && request->physical_gpu >= 0;
  if (on_gpu) judge_.launch_order.note_start(*members_[request->rank], request);
  std::optional<Match> match =
      is_transfer(request->summary.operation) ? post_transfer(request) : post_collective(request);
  if (!match || !on_gpu) return match;
  std::optional<Crossing> crossing = judge_.launch_order.note_match(match->requests, members_);
  if (!crossing) return match;
  judge_.blame(std::move(*crossing));
  return std::nullopt;
}

Requests Group::connect(const std::shared_ptr<Request>& request) {
  const int rank = request->rank;
  const int peer = request->summary.root;
  const Ends ends =
      request->between_two ? Ends(std::min(rank, peer), std::max(rank, peer)) : Ends(-1, -1);
  const auto meeting = connecting_.try_emplace({ends, connections_made_[{ends, rank}]++}).first;
  meeting->second.push_back(request);
  const int needed = !request->between_two ? size() : rank == peer ? 1 : 2;
  if (std::ssize(meeting->second) < needed) return {};
  return std::move(connecting_.extract(meeting).mapped());
}

const ProcessRecord* Group::dead_partner(const Request& request) {
  if (is_transfer(request.summary.operation) && request.summary.root >= 0) {
    const ProcessRecord* peer = members_[request.summary.root];
    return is_dead(*peer) ? peer : nullptr;
  }
  if (dead_member_ != nullptr) return dead_member_;
  const auto dead = std::ranges::find_if(members_, [](const auto* each) { return is_dead(*each); });
  return dead_member_ = dead == members_.end() ? nullptr : *dead;
}

std::optional<Match> Group::post_collective(const std::shared_ptr<Request>& request) {
  const int64_t sequence = request->summary.sequence = ++posted_[request->rank];
  Collective& collective = collectives_[sequence];
  collective.requests.resize(members_.size());
  collective.requests[request->rank] = request;
  if (++collective.arrived < size()) return std::nullopt;

  Match match{std::move(collective.requests)};
  collectives_.erase(sequence);
  if (!can_pair(match.requests)) return std::nullopt;
  if (const auto sites = find_other_site(match.requests, members_))
    warn_once(sites->warning, sites->key);
  note_passes(match.requests);
  if (rules_ == Rules::kNccl &&
      !std::ranges::equal(match.requests, distinct_gpus_, {}, &Request::physical_gpu)) {
    match.error = find_shared_gpu(match.requests);
    if (!match.error)
      std::ranges::transform(match.requests, distinct_gpus_.begin(), &Request::physical_gpu);
  }
  return match;
}

std::optional<Match> Group::post_transfer(const std::shared_ptr<Request>& request) {
  const bool sends = request->summary.operation == Operation::kSend;
  auto& queue = transfers_[sends ? request->summary.root : request->rank];
  const auto partner = std::ranges::find_if(queue, [&](const auto& other) {
    const Request& send = sends ? *request : *other;
    const Request& recv = sends ? *other : *request;
    return other->summary.operation != request->summary.operation &&
           (recv.summary.root < 0 || recv.summary.root == send.rank) &&
           (rules_ == Rules::kNccl ? recv.between_two == send.between_two : recv.tag == send.tag);
  });
  if (partner == queue.end()) {
    queue.push_back(request);
    return std::nullopt;
  }
  const Requests pair = sends ? Requests{request, *partner} : Requests{*partner, request};
  queue.erase(partner);
  if (!can_pair(pair)) return std::nullopt;
  return Match{pair, rules_ == Rules::kNccl ? find_shared_gpu(pair) : nullptr};
}

bool Group::can_pair(const Requests& requests) {
  const bool first_cut_off = members_[requests.front()->rank]->cut_off;
  for (const auto& request : requests) {
    const ProcessRecord& member = *members_[request->rank];
    // An exception does not take back what the process has queued on its GPU.
    const bool has_left = member.killed || (member.failure && rules_ == Rules::kGloo);
    if (has_left || member.cut_off != first_cut_off) return false;
  }
  std::optional<Mismatch> mismatch = find_difference(requests, members_);
  if (!mismatch) return true;
  for (const auto& request : requests)
    mismatch->calls.emplace_back(members_[request->rank], request->summary);
  judge_.blame(std::move(*mismatch));
  return false;
}

std::exception_ptr Group::find_shared_gpu(const Requests& requests) const {
  std::map<std::pair<int, int>, const ProcessRecord*> users;
  for (const auto& request : requests) {
    const int gpu = request->physical_gpu;
    const ProcessRecord* one = members_[request->rank];
    const ProcessRecord* other = users.try_emplace({one->node, gpu}, one).first->second;
    if (other == one) continue;
    const auto owns_another = [gpu](const ProcessRecord* process) {
      return !process->own_gpus.empty() && process->own_gpus.front() != gpu;
    };
    if (owns_another(other)) std::swap(one, other);
    if (owns_another(one)) {
      return std::make_exception_ptr(Error(fmt::format(
          "Duplicate GPU: rank {} ran {} on GPU {} of {} but owns GPU {}, and rank {} ran it there "
          "too. NCCL needs a GPU for each rank, so use the rank's own device.",
          one->rank(), to_string(request->summary.operation), gpu, one->host, one->own_gpus.front(),
          other->rank())));
    }
    return std::make_exception_ptr(MisconfigurationError(
        fmt::format("Duplicate GPU: ranks {} and {} both use GPU {} of {}. NCCL needs a GPU for "
                    "each rank.",
                    other->rank(), one->rank(), gpu, one->host)));
  }
  return nullptr;
}

// A rank with no data may stand in for its backward pass on purpose, so this too is a finding.
void Group::note_passes(const Requests& requests) {
  const auto in_backward = [](const auto& request) { return request->summary.in_backward; };
  const auto inside = std::ranges::find_if(requests, in_backward);
  if (inside == requests.end() || !(*inside)->summary.purpose.empty()) return;
  const auto outside = std::ranges::find_if_not(requests, in_backward);
  if (outside == requests.end()) return;
  const auto place = [](const Request& request) {
    const std::string site = describe_site(request.summary);
    return site.empty() ? site : " at " + site;
  };
  warn_once(
      {"passes_differ",
       fmt::format(
           "{} paired the backward pass of rank {}{} with a call that rank {} made outside one{}. "
           "A rank whose loss does not depend on a collective's result skips it in backward, and "
           "its next collective takes the place. "
           "Let the result reach the loss on every rank, if only times zero.",
           describe_call((*inside)->summary), members_[(*inside)->rank]->rank(), place(**inside),
           members_[(*outside)->rank]->rank(), place(**outside))},
      "passes" + place(**inside) + place(**outside));
}

void Group::warn_once(const Warning& warning, const std::string& key) {
  if (!warned_of_.insert(key).second) return;
  for (ProcessRecord* member : members_) member->warnings.push_back(warning);
}

}  // namespace lockstep::test::internal

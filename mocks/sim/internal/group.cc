#include "lockstep/mocks/sim/internal/group.h"

#include <algorithm>
#include <cstring>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/mocks/sim/internal/arithmetic.h"

namespace lockstep::test::internal {
namespace {

// Round figures, so that virtual time moves. They predict no real network.
constexpr Time kLatency = std::chrono::microseconds(20);
constexpr int64_t kBytesPerNanosecond = 10;

std::optional<Mismatch> find_difference(const std::vector<std::shared_ptr<Request>>& requests,
                                        const std::vector<Process*>& members) {
  for (const auto& request : requests) {
    const std::string_view difference = disagreement(requests.front()->summary, request->summary);
    if (!difference.empty()) return Mismatch{.difference = std::string(difference)};
  }
  if (requests.front()->call.operation != Operation::kAllToAll) return std::nullopt;
  for (const auto& from : requests) {
    for (const auto& to : requests) {
      const int64_t sent = from->call.inputs[to->rank].numel();
      const int64_t expected = to->call.outputs[from->rank].numel();
      if (sent == expected) continue;
      return Mismatch{
          .difference = "split sizes",
          .advice = fmt::format(
              "Here rank {} sends {} to rank {}, which expects {}. Each rank must expect from a "
              "peer what that peer sends it, so exchange the split sizes first.",
              members[from->rank]->record.rank(), lockstep::internal::counted(sent, "element"),
              members[to->rank]->record.rank(), expected)};
    }
  }
  return std::nullopt;
}

}  // namespace

Group::Group(World& world, Rules rules, std::vector<Process*> members)
    : world_(world),
      id_(world.groups_made++),
      rules_(rules),
      members_(std::move(members)),
      posted_(members_.size()),
      distinct_gpus_(members_.size(), -1) {}

std::shared_ptr<Group> Group::subgroup(const std::vector<int>& ranks, Rules rules, int occurrence) {
  std::shared_ptr<Group>& group = subgroups_[{ranks, occurrence}];
  if (!group) {
    std::vector<Process*> members;
    members.reserve(ranks.size());
    for (const int rank : ranks) members.push_back(members_[rank]);
    group = std::make_shared<Group>(world_, rules, ranks.empty() ? members_ : members);
  }
  if (group->rules_ != rules) {
    throw MisconfigurationError("The members of a subgroup ask for different backends.");
  }
  return group;
}

void Group::post(const std::shared_ptr<Request>& request) {
  const Operation operation = request->call.operation;
  if (operation == Operation::kSend || operation == Operation::kRecv) return post_transfer(request);

  const int64_t sequence = request->summary.sequence = ++posted_[request->rank];
  Collective& collective = collectives_[sequence];
  collective.requests.resize(members_.size());
  collective.requests[request->rank] = request;
  if (++collective.arrived < size()) return;

  const Requests requests = std::move(collective.requests);
  collectives_.erase(sequence);
  if (!can_pair(requests)) return;
  note_call_sites(requests);
  if (rules_ == Rules::kNccl &&
      !std::ranges::equal(requests, distinct_gpus_, {}, &Request::physical_gpu)) {
    if (const std::exception_ptr error = find_shared_gpu(requests))
      return complete(requests, error);
    std::ranges::transform(requests, distinct_gpus_.begin(), &Request::physical_gpu);
  }
  std::vector<const Call*> calls;
  calls.reserve(requests.size());
  for (const auto& each : requests) calls.push_back(&each->call);
  if (!request->release) perform(calls);
  complete(requests, nullptr);
}

void Group::post_transfer(const std::shared_ptr<Request>& request) {
  const bool sends = request->call.operation == Operation::kSend;
  auto& queue = transfers_[sends ? request->call.root : request->rank];
  const auto partner = std::ranges::find_if(queue, [&](const auto& other) {
    const Request& send = sends ? *request : *other;
    const Call& recv = (sends ? other : request)->call;
    return other->call.operation != request->call.operation &&
           (recv.root < 0 || recv.root == send.rank) &&
           (rules_ == Rules::kNccl || recv.tag == send.call.tag);
  });
  if (partner == queue.end()) return queue.push_back(request);

  const Requests pair = sends ? Requests{request, *partner} : Requests{*partner, request};
  queue.erase(partner);
  if (!can_pair(pair)) return;
  const std::exception_ptr error = rules_ == Rules::kNccl ? find_shared_gpu(pair) : nullptr;
  if (!error && !request->release) transfer(pair[0]->call, pair[1]->call);
  pair[1]->source = pair[0]->rank;
  complete(pair, error);
}

bool Group::can_pair(const Requests& requests) {
  const bool first_cut_off = members_[requests.front()->rank]->record.cut_off;
  for (const auto& request : requests) {
    const Process& member = *members_[request->rank];
    if (member.killed() || member.record.failure || member.record.cut_off != first_cut_off) {
      return false;
    }
  }
  std::optional<Mismatch> found = find_difference(requests, members_);
  if (!found) return true;
  if (!world_.has_cause()) {
    Mismatch& mismatch = world_.mismatch.emplace(std::move(*found));
    for (const auto& request : requests) {
      mismatch.calls.emplace_back(&members_[request->rank]->record, request->summary);
    }
    world_.scheduler.stop_clock();
  }
  return false;
}

std::exception_ptr Group::find_shared_gpu(const Requests& requests) const {
  std::map<std::pair<int, int>, const ProcessRecord*> users;
  for (const auto& request : requests) {
    const int gpu = request->physical_gpu;
    const ProcessRecord* one = &members_[request->rank]->record;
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
          one->rank(), to_string(request->call.operation), gpu, one->host, one->own_gpus.front(),
          other->rank())));
    }
    return std::make_exception_ptr(MisconfigurationError(
        fmt::format("Duplicate GPU: ranks {} and {} both use GPU {} of {}. NCCL needs a GPU for "
                    "each rank.",
                    other->rank(), one->rank(), gpu, one->host)));
  }
  return nullptr;
}

// A barrier in each arm of an `if` is correct, so this is a finding and no mismatch.
void Group::note_call_sites(const Requests& requests) {
  const CallSummary& first = requests.front()->summary;
  if (!first.purpose.empty() || first.site.line == 0) return;
  const auto other = std::ranges::find_if(requests, [&](const auto& request) {
    const CallSite& site = request->summary.site;
    return site.line != 0 &&
           (site.line != first.site.line || std::strcmp(site.file, first.site.file) != 0);
  });
  if (other == requests.end()) return;
  const std::string here = describe_site(first.site);
  const std::string there = describe_site((*other)->summary.site);
  if (!noted_call_sites_.insert(here + there).second) return;
  const Warning warning{
      "call_sites_differ",
      fmt::format("{} paired rank {} at {} with rank {} at {}. Check that they are meant to meet.",
                  describe_call(first), members_.front()->record.rank(), here,
                  members_[(*other)->rank]->record.rank(), there)};
  for (Process* member : members_) member->record.warnings.push_back(warning);
}

void Group::complete(const Requests& requests, const std::exception_ptr& error) {
  const CallSummary& summary = requests.front()->summary;
  const at::Tensor share = requests.front()->call.share();
  const auto bytes = static_cast<int64_t>(share.defined() ? share.nbytes() : 0);
  Scheduler& scheduler = world_.scheduler;
  scheduler.spend(kLatency + Time(bytes / kBytesPerNanosecond));
  scheduler.note_progress();
  scheduler.trace().add(id_).add(to_string(summary.operation)).add(summary.purpose).add(bytes);
  scheduler.trace().add(summary.reduce_operator).add(summary.root);
  for (const auto& request : requests) {
    request->error = error;
    // Holding the tensors any longer would show as GPU memory that the program does not use.
    request->call.inputs.clear();
    request->call.outputs.clear();
    if (request->release) request->release(*request);
    members_[request->rank]->complete(*request);
  }
}

}  // namespace lockstep::test::internal

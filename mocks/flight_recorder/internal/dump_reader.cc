#include "lockstep/mocks/flight_recorder/internal/dump_reader.h"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include <c10/util/hash.h>
#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/mocks/flight_recorder/internal/authorship.h"
#include "lockstep/mocks/flight_recorder/internal/call_names.h"
#include "lockstep/mocks/flight_recorder/internal/parse_json.h"

namespace lockstep::test::internal::recorder {
namespace {

/// The values of one entry.
struct Fields {
  Value name, group, group_id, record_id, sequence, transfer_sequence, created, completed, state,
      retired, timeout, input_sizes, input_dtypes, output_sizes, output_dtypes, frames, unused;
};

Value Fields::* field_named(std::string_view key) {
  static const std::unordered_map<std::string_view, Value Fields::*> kFields = {
      {"profiling_name", &Fields::name},
      {"process_group", &Fields::group},
      {"pg_id", &Fields::group_id},
      {"record_id", &Fields::record_id},
      {"collective_seq_id", &Fields::sequence},
      {"p2p_seq_id", &Fields::transfer_sequence},
      {"time_created_ns", &Fields::created},
      {"time_discovered_completed_ns", &Fields::completed},
      {"state", &Fields::state},
      {"retired", &Fields::retired},
      {"timeout_ms", &Fields::timeout},
      {"input_sizes", &Fields::input_sizes},
      {"input_dtypes", &Fields::input_dtypes},
      {"output_sizes", &Fields::output_sizes},
      {"output_dtypes", &Fields::output_dtypes},
      {"frames", &Fields::frames}};
  const auto found = kFields.find(key);
  return found == kFields.end() ? &Fields::unused : found->second;
}

struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;  // NOLINT(readability-identifier-naming)
};

/// Remembers what a function makes of each text. Its keys and results never move.
template <typename Result>
class Memo {
 public:
  const std::pair<const std::string, Result>& get(std::string_view text, const auto& make) {
    const auto found = known_.find(text);
    return found != known_.end() ? *found : *known_.emplace(text, make(text)).first;
  }

 private:
  std::unordered_map<std::string, Result, TextHash, std::equal_to<>> known_;
};

struct CallHash {
  size_t operator()(const Call& call) const {
    return c10::get_hash(call.operation, call.peer, call.shape, call.elements_received, call.parts,
                         call.line, call.timeout.count());
  }
};

c10::ScalarType parse_dtype(std::string_view name) {
  for (int i = 0; i < static_cast<int>(c10::ScalarType::Undefined); ++i) {
    if (name == c10::toString(static_cast<c10::ScalarType>(i))) return c10::ScalarType(i);
  }
  return c10::ScalarType::Undefined;
}

/// From text such as "[0, 1]".
Roster parse_roster(std::string_view text) {
  Roster roster{.digest = std::hash<std::string_view>()(text)};
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  if (text.empty()) return roster;
  for (const std::string_view word : lockstep::internal::split(text, ',')) {
    roster.ranks.push_back(lockstep::internal::parse_integer(word).value_or(-1));
  }
  roster.sorted = roster.ranks;
  std::ranges::sort(roster.sorted);
  if (roster.sorted.front() < 0 || roster.sorted.back() >= kMostRanks ||
      std::ranges::adjacent_find(roster.sorted) != roster.sorted.end()) {
    throw BadData(fmt::format("the ranks of one of its groups are not distinct numbers below {}",
                              kMostRanks));
  }
  return roster;
}

bool is_pickle(std::string_view bytes) { return bytes.starts_with('\x80'); }

bool is_json_object(std::string_view bytes) {
  const size_t first = bytes.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  return first != std::string_view::npos && bytes[first] == '{';
}

}  // namespace

struct DumpReader::Shared {
  std::unordered_set<Call, CallHash> calls;
  Memo<Roster> rosters;
  Memo<Author> files;
  Memo<CallName> names;
  Memo<c10::ScalarType> dtypes;
};

struct DumpReader::Scratch {
  PlainData data{"a Flight Recorder dump"};
  Call call;
};

class DumpReader::Reading {
 public:
  Reading(Shared& shared, Scratch& scratch)
      : shared_(shared), data_(scratch.data), call_(scratch.call), frames_(data_.containers()) {}

  Dump read(Value root) {
    if (data_.find(root, "version").kind != Value::Kind::kText ||
        (data_.find(root, "pg_config").is_none() && data_.find(root, "entries").is_none())) {
      throw BadData("it is not a Flight Recorder dump");
    }
    read_groups(root);
    const std::span<const Value> entries = data_.list(data_.find(root, "entries"));
    for (const Value& entry : entries) read_entry(fields_of(entry));
    for (size_t i = 0; i < dump_.tracks.size(); ++i) finish(dump_.tracks[i], batches_[i]);
    dump_.unknown_calls.assign(unknown_.begin(), unknown_.end());
    return std::move(dump_);
  }

 private:
  struct Frame {
    const std::pair<const std::string, Author>* file = nullptr;
    int line = 0;
  };
  /// Of one track, the entries that a closing one would be about.
  struct Batch {
    bool of_transfers = false;
    int64_t number = -1;
    size_t size = 0;
    bool may_be_cut = false;  ///< The ring may have dropped its first members.
  };

  void read_groups(Value root) {
    dump_.names_library = !data_.text(data_.find(root, "comm_lib_version")).empty() ||
                          !data_.text(data_.find(root, "nccl_version")).empty();
    const std::span<const Value> groups = data_.dictionary(data_.find(root, "pg_config"));
    for (size_t i = 0; i < groups.size(); i += 2) {
      const std::string_view ranks = data_.text(data_.find(groups[i + 1], "ranks"));
      const Roster& roster = shared_.rosters.get(ranks, parse_roster).second;
      if (!roster.ranks.empty()) dump_.rosters.emplace(data_.text(groups[i]), &roster);
    }
    const std::span<const Value> status = data_.dictionary(data_.find(root, "pg_status"));
    for (size_t i = 0; i < status.size(); i += 2) {
      dump_.last_enqueued[data_.integer(status[i])] =
          data_.integer(data_.find(status[i + 1], "last_enqueued_collective"));
    }
  }

  // A pickle spells each key once, and every entry has them in one order.
  Fields fields_of(Value entry) {
    Fields fields;
    const std::span<const Value> pairs = data_.dictionary(entry);
    keys_.resize(std::max(keys_.size(), pairs.size() / 2), {nullptr, &Fields::unused});
    for (size_t i = 0; i < pairs.size(); i += 2) {
      auto& [spelling, field] = keys_[i / 2];
      if (pairs[i].kind != Value::Kind::kText || pairs[i].as.text != spelling) {
        const std::string_view key = data_.text(pairs[i]);
        spelling = key.data();
        field = field_named(key);
      }
      fields.*field = pairs[i + 1];
    }
    if (fields.name.is_none() || fields.sequence.is_none() || fields.group.is_none()) {
      throw BadData(
          "an entry lacks profiling_name, process_group or collective_seq_id, so it is damaged "
          "or from an old PyTorch");
    }
    return fields;
  }

  // Bounded, so that no sum or difference of two overflows.
  int64_t count(Value value) { return std::clamp<int64_t>(data_.integer(value), 0, kLargest); }

  void read_entry(const Fields& fields) {
    if (!fields.record_id.is_none() && count(fields.record_id) != entries_read_)
      dump_.whole = false;
    const auto& [spelling, name] = shared_.names.get(data_.text(fields.name), parse_call_name);
    Entry entry{.created = Time(std::chrono::nanoseconds(count(fields.created))),
                .sequence = count(fields.sequence),
                .launch = entries_read_++};
    const Time completed{std::chrono::nanoseconds(count(fields.completed))};
    dump_.newest = std::max({dump_.newest, entry.created, completed});
    const std::chrono::nanoseconds timeout = timeout_of(fields);
    if (data_.text(fields.state) == "completed") {
      // Aborting a communicator after a timeout lets its kernels end too.
      entry.progress =
          completed - entry.created < timeout ? Progress::kCompleted : Progress::kEnded;
    } else if (data_.integer(fields.retired) != 0) {
      entry.progress = Progress::kEnded;
    }

    const size_t index = track_of(fields, name.backend);
    Track& track = dump_.tracks[index];
    Batch& batch = batches_[index];
    if (name.closes_batch) return close(track, batch, entry);
    if (!name.operation) {
      unknown_.insert(spelling);
      return;
    }
    const bool transfers = is_transfer(*name.operation);
    const int64_t number = transfers ? count(fields.transfer_sequence) : entry.sequence;
    if (batch.of_transfers != transfers || batch.number != number) {
      if (!batch.of_transfers && batch.size > 1) merge(track, batch);
      batch = {transfers, number, 0, !dump_.whole && entry.launch == 0};
      if (!transfers && !track.collectives.empty() && track.collectives.back().sequence >= number) {
        track.collectives.clear();  // The count has started again.
      }
    }
    ++batch.size;
    call_.timeout = timeout;
    entry.call = read_call(fields, name);
    (transfers ? track.transfers : track.collectives).push_back(entry);
  }

  std::chrono::nanoseconds timeout_of(const Fields& fields) {
    constexpr std::chrono::milliseconds kNcclDefault = std::chrono::minutes(10);
    constexpr std::chrono::milliseconds kLongest = std::chrono::years(1);
    const std::chrono::milliseconds given(count(fields.timeout));
    return given.count() == 0 ? kNcclDefault : std::min(given, kLongest);
  }

  size_t track_of(const Fields& fields, const std::string& backend) {
    const std::span<const Value> group = data_.list(fields.group);
    if (group.size() != 2) throw BadData("a process_group is not a name and a description");
    const std::string_view name = data_.text(group[0]);
    const int64_t id = count(fields.group_id);
    const auto [place, is_new] =
        track_places_.try_emplace({name.empty() ? id : 0, name, backend}, dump_.tracks.size());
    const size_t index = place->second;
    dump_.tracks.resize(track_places_.size());
    batches_.resize(track_places_.size());
    // After destroy_process_group, new groups take the old names.
    if (is_new || dump_.tracks[index].id != id) {
      dump_.tracks[index] = {backend, std::string(name), std::string(data_.text(group[1])), id};
      batches_[index] = {};
    }
    return index;
  }

  // The members of a batch stay "scheduled". Only the entry that closes it has the state.
  void close(Track& track, Batch& batch, const Entry& closing) {
    std::vector<Entry>& entries = batch.of_transfers ? track.transfers : track.collectives;
    for (Entry& member : std::span(entries).last(batch.size)) {
      member.progress = closing.progress;
      member.launch = closing.launch;
    }
    if (!batch.of_transfers && batch.may_be_cut) {
      entries.clear();
    } else if (!batch.of_transfers && batch.size > 1) {
      merge(track, batch);
    }
    batch = {};
  }

  void merge(Track& track, const Batch& batch) {
    const std::span members = std::span(track.collectives).last(batch.size);
    Call whole = *members.front().call;
    whole.parts.clear();
    whole.elements = whole.elements_received = 0;
    for (const Entry& member : members) {
      whole.parts.push_back(member.call->elements);
      whole.elements = std::min(whole.elements + member.call->elements, kLargest);
      whole.elements_received =
          std::min(whole.elements_received + member.call->elements_received, kLargest);
    }
    whole.shape = {whole.elements};
    members.front().call = &*shared_.calls.insert(std::move(whole)).first;
    track.collectives.resize(track.collectives.size() - batch.size + 1);
  }

  void finish(Track& track, const Batch& batch) {
    // A batch that was never closed was never started.
    if (!batch.of_transfers && batch.size > 1) {
      track.collectives.resize(track.collectives.size() - batch.size);
    }
    // A communicator runs its collectives in order.
    const auto last = std::ranges::find(track.collectives.rbegin(), track.collectives.rend(),
                                        Progress::kCompleted, &Entry::progress);
    for (auto entry = last; entry != track.collectives.rend(); ++entry) {
      entry->progress = Progress::kCompleted;
    }
    track.collectives.shrink_to_fit();
    track.transfers.shrink_to_fit();
  }

  int64_t elements_of(Value shape) {
    int64_t product = 1;
    for (const Value& size : data_.list(shape)) {
      if (size.is_none() || __builtin_mul_overflow(product, count(size), &product) ||
          product > kLargest) {
        throw BadData("it has a shape that no tensor has");
      }
    }
    return product;
  }

  int64_t elements_of(std::span<const Value> shapes) {
    int64_t sum = 0;
    for (const Value& shape : shapes) sum = std::min(sum + elements_of(shape), kLargest);
    return sum;
  }

  const Call* read_call(const Fields& fields, const CallName& name) {
    const Operation operation = call_.operation = *name.operation;
    call_.peer = name.peer;
    // The side that holds this rank's share, and the other.
    std::span<const Value> share = data_.list(fields.input_sizes);
    std::span<const Value> other = data_.list(fields.output_sizes);
    Value dtypes = fields.input_dtypes;
    // NCCL records a scatter the wrong way round.
    const bool scatters =
        operation == Operation::kScatter && (name.backend == "gloo" || share.size() > 1);
    if (scatters || operation == Operation::kReduceScatter ||
        (share.empty() && operation != Operation::kAllToAll)) {
      std::swap(share, other);
      dtypes = fields.output_dtypes;
    }
    if (operation == Operation::kBarrier) share = {};

    const std::span<const Value> names = data_.list(dtypes);
    call_.dtype = share.empty() || names.empty()
                      ? c10::ScalarType::Undefined
                      : shared_.dtypes.get(data_.text(names.front()), parse_dtype).second;
    call_.elements = elements_of(share);
    call_.elements_received =
        operation == Operation::kAllToAll || operation == Operation::kAllGather ? elements_of(other)
                                                                                : 0;
    call_.shape.clear();
    if (share.size() == 1) {
      for (const Value& size : data_.list(share.front())) call_.shape.push_back(count(size));
    } else {
      call_.shape.push_back(call_.elements);
    }
    call_.parts.clear();
    if ((operation == Operation::kAllGather || operation == Operation::kReduceScatter) &&
        share.size() == 1 && other.size() > 1) {
      for (const Value& shape : other) call_.parts.push_back(elements_of(shape));
      if (std::ranges::min(call_.parts) == std::ranges::max(call_.parts)) call_.parts.clear();
    }
    read_site(fields.frames);
    const auto known = shared_.calls.find(call_);
    return known != shared_.calls.end() ? &*known : &*shared_.calls.insert(call_).first;
  }

  // Frames come innermost first.
  void read_site(Value frames) {
    call_.file = "";
    call_.line = 0;
    Author best = Author::kPlatform;
    for (const Value& each : data_.list(frames)) {
      if (each.kind != Value::Kind::kDictionary) continue;
      dump_.has_frames = true;
      Frame& frame = frames_[each.extent];
      if (frame.file == nullptr) {
        frame.file = &shared_.files.get(data_.text(data_.find(each, "filename")), author_of);
        frame.line = static_cast<int>(std::min<int64_t>(count(data_.find(each, "line")), INT_MAX));
      }
      if (frame.line == 0 || frame.file->second <= best) continue;
      best = frame.file->second;
      call_.file = frame.file->first.c_str();
      call_.line = frame.line;
      if (best == Author::kUser) return;
    }
  }

  static constexpr int64_t kLargest = INT64_MAX / 2;

  Shared& shared_;
  PlainData& data_;
  Call& call_;
  std::vector<Frame> frames_;  ///< By the number of their dictionaries, which entries share.
  std::vector<std::pair<const char*, Value Fields::*>> keys_;
  std::map<std::tuple<int64_t, std::string_view, std::string_view>, size_t> track_places_;
  std::vector<Batch> batches_;  ///< By track.
  std::set<std::string> unknown_;
  int entries_read_ = 0;
  Dump dump_;
};

bool starts_like_dump(std::string_view bytes) {
  constexpr std::array kKeys = {"pg_config", "comm_lib_version", "collective_seq_id"};
  return (is_pickle(bytes) || is_json_object(bytes)) && std::ranges::any_of(kKeys, [&](auto* key) {
           return bytes.find(key) != std::string_view::npos;
         });
}

DumpReader::DumpReader()
    : shared_(std::make_shared<Shared>()), scratch_(std::make_unique<Scratch>()) {}

DumpReader::~DumpReader() = default;

Dump DumpReader::read(std::string_view bytes) {
  if (bytes.empty()) throw BadData("it is empty");
  if (!is_pickle(bytes) && !is_json_object(bytes)) {
    throw BadData("it is not a Flight Recorder dump, which is a bare pickle or JSON in UTF-8");
  }
  PlainData& data = scratch_->data;
  const Value root = is_pickle(bytes) ? unpickle(bytes, data) : parse_json(bytes, data);
  Dump dump = Reading(*shared_, *scratch_).read(root);
  dump.storage = shared_;
  return dump;
}

}  // namespace lockstep::test::internal::recorder

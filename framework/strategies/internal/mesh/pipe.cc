#include "lockstep/framework/strategies/internal/mesh/pipe.h"

#include <cstring>

#include <ATen/ATen.h>

#include "lockstep/framework/internal/require.h"

namespace lockstep::internal {
namespace {

using Words = std::vector<int64_t>;
using Move = std::function<void(const Communicator&, std::vector<at::Tensor>)>;

std::span<const int64_t> take_words(std::span<const int64_t>& words, size_t count) {
  if (count > words.size()) throw Error("The pipeline's stages have run different code.");
  return std::exchange(words, words.subspan(count)).first(count);
}

void describe(const at::Tensor& tensor, Words& words) {
  if (!tensor.defined()) return words.push_back(-1);
  words.insert(words.end(), {tensor.dim(), static_cast<int64_t>(tensor.scalar_type()),
                             int64_t{tensor.is_cpu()}, int64_t{tensor.requires_grad()}});
  words.insert(words.end(), tensor.sizes().begin(), tensor.sizes().end());
}

struct Outline {
  at::IntArrayRef sizes;
  at::TensorOptions options;
  bool requires_grad = false;
};

std::optional<Outline> take_outline(std::span<const int64_t>& words, at::Device device) {
  const int64_t dim = take_words(words, 1)[0];
  if (dim < 0) return std::nullopt;
  const auto fields = take_words(words, 3 + dim);
  return Outline{
      {fields.data() + 3, static_cast<size_t>(dim)},
      at::dtype(static_cast<at::ScalarType>(fields[0])).device(fields[1] != 0 ? at::kCPU : device),
      fields[2] != 0};
}

void give(const Parcel& parcel, const Mesh& mesh, const Move& move) {
  Words words{std::ssize(parcel.tensors)};
  for (const at::Tensor& each : parcel.tensors) describe(each, words);
  words.insert(words.end(), parcel.words.begin(), parcel.words.end());
  move(mesh.stage_hosts, {at::tensor(Words{std::ssize(words)})});
  move(mesh.stage_hosts, {at::tensor(words)});
  for (const at::Tensor& each : parcel.tensors) {
    if (!each.defined() || each.numel() == 0) continue;
    move(mesh.stages, {each.detach().to(mesh.stages.transport_device()).contiguous()});
  }
}

Parcel take(const Mesh& mesh, const Move& move) {
  const at::Tensor length = at::empty({1}, at::kLong);
  move(mesh.stage_hosts, {length});
  const at::Tensor header = at::empty({length.item<int64_t>()}, at::kLong);
  move(mesh.stage_hosts, {header});
  std::span<const int64_t> words(header.data_ptr<int64_t>(), header.numel());
  Parcel parcel{std::vector<at::Tensor>(take_words(words, 1)[0])};
  for (at::Tensor& each : parcel.tensors) {
    const std::optional<Outline> outline = take_outline(words, mesh.stages.device());
    if (!outline) continue;
    each = at::empty(outline->sizes, outline->options.device(mesh.stages.transport_device()));
    if (each.numel() > 0) move(mesh.stages, {each});
    each = each.to(outline->options).set_requires_grad(outline->requires_grad);
  }
  parcel.words.assign(words.begin(), words.end());
  return parcel;
}

size_t words_for(size_t bytes) { return (bytes + sizeof(int64_t) - 1) / sizeof(int64_t); }

struct Describer : Walker {
  Describer(const UnitCall& of, Words& into) : call(of), words(into) {}
  void tensor(at::Tensor& tensor) override { describe(tensor, words); }
  void bytes(void* data, size_t size) override {
    words.resize(words.size() + words_for(size));
    std::memcpy(&*(words.end() - static_cast<int64_t>(words_for(size))), data, size);
  }
  void opaque(const std::type_info& type) override {
    misconfigured(
        "{} returns a {}, which cannot go to another pipeline stage. Return tensors and numbers, "
        "by themselves or in a tuple, a vector or a plain struct.",
        call.module().name(), c10::demangle(type.name()));
  }

  const UnitCall& call;
  Words& words;
};

struct Imitator : Walker {
  Imitator(std::span<const int64_t>& from, at::Device on) : words(from), device(on) {}
  void tensor(at::Tensor& tensor) override {
    const std::optional<Outline> outline = take_outline(words, device);
    tensor = outline ? at::empty(outline->sizes, outline->options) : at::Tensor();
    if (outline && !tensor.is_floating_point()) tensor.zero_();  // It may be used as an index.
  }
  void bytes(void* data, size_t size) override {
    std::memcpy(data, take_words(words, words_for(size)).data(), size);
  }

  std::span<const int64_t>& words;
  at::Device device;
};

}  // namespace

void Pipe::send(const Parcel& parcel, int to, std::string_view purpose) const {
  const ScopedLabel label(purpose, site);
  give(parcel, mesh_, [&](const Communicator& ranks, auto one) {
    ranks.process_group()->send(one, to, 0)->wait();
  });
}

Parcel Pipe::receive(int from, std::string_view purpose) const {
  const ScopedLabel label(purpose, site);
  return take(mesh_, [&](const Communicator& ranks, auto one) {
    ranks.process_group()->recv(one, from, 0)->wait();
  });
}

Parcel Pipe::broadcast(const Parcel& parcel, int root, std::string_view purpose) const {
  const Move move = [&](const Communicator& ranks, const auto& one) {
    ranks.broadcast(one[0], root, purpose, site);
  };
  if (mesh_.stage() != root) return take(mesh_, move);
  give(parcel, mesh_, move);
  Parcel own = parcel;
  for (at::Tensor& each : own.tensors) {
    if (each.defined()) each = each.detach().set_requires_grad(each.requires_grad());
  }
  return own;
}

void Pipe::broadcast_result(UnitCall& call, int root) const {
  Parcel parcel;
  if (mesh_.stage() == root) {
    describe_result(call, parcel.words);
    call.for_each_result([&](const at::Tensor& each) { parcel.tensors.push_back(each); });
  }
  parcel = broadcast(parcel, root, "result of a unit");
  std::span<const int64_t> words(parcel.words);
  if (mesh_.stage() != root) imitate_result(call, words, mesh_.stages.device());
  call.for_each_result([next = parcel.tensors.begin()](at::Tensor& each) mutable {
    each = next->defined() ? next->detach() : *next;
    ++next;
  });
}

void describe_result(UnitCall& call, Words& words) {
  Describer describer(call, words);
  call.walk_result(describer);
}

void imitate_result(UnitCall& call, std::span<const int64_t>& words, at::Device device) {
  Imitator imitator(words, device);
  call.walk_result(imitator);
}

}  // namespace lockstep::internal

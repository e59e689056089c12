#include "lockstep/framework/collectives/communicator.h"

#include <cstring>

#include <ATen/ATen.h>

#include "lockstep/framework/internal/digest.h"
#include "lockstep/framework/state/internal/archive.h"
#include "lockstep/framework/state/pickle.h"

namespace lockstep {
namespace {

at::Tensor tensor_of(std::string_view bytes, int64_t size) {
  at::Tensor tensor = at::zeros({size}, at::kByte);
  std::ranges::copy(bytes, static_cast<char*>(tensor.data_ptr()));
  return tensor;
}

std::string_view bytes_of(const at::Tensor& cpu_tensor) {
  return {static_cast<const char*>(cpu_tensor.const_data_ptr()), cpu_tensor.nbytes()};
}

constexpr size_t kLengthBytes = sizeof(uint64_t);

std::string with_length(std::string_view bytes, uint64_t length) {
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes).append(bytes);
}

uint64_t length_in(std::string_view bytes) {
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  return length;
}

// Each row is a length and then that many bytes.
std::vector<c10::IValue> decode(const std::vector<at::Tensor>& rows) {
  std::vector<c10::IValue> values;
  for (const at::Tensor& row : rows) {
    const at::Tensor on_host = row.cpu();
    const std::string_view bytes = bytes_of(on_host);
    values.push_back(internal::read_archive(bytes.substr(kLengthBytes, length_in(bytes))));
  }
  return values;
}

std::vector<at::Tensor> empty_like_each(const at::Tensor& tensor, int count) {
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape.insert(shape.begin(), count);
  return at::empty(shape, tensor.options()).unbind();
}

PendingCollective copied(const at::Tensor& output, const at::Tensor& input) {
  output.copy_(input);
  return {};
}

}  // namespace

void PendingCollective::wait() {
  if (work_) std::exchange(work_, nullptr)->wait();
}

Communicator::Communicator(c10::intrusive_ptr<c10d::ProcessGroup> group, at::Device device)
    : group_(std::move(group)),
      device_(device),
      transport_device_(group_ && group_->getBackendName() == "nccl" ? device : at::kCPU) {}

void Communicator::barrier(std::string_view purpose, CallSite site) const {
  if (!group_) return;
  const ScopedLabel label(purpose, site);
  c10d::BarrierOptions options;
  if (device_.is_cuda()) options.device_ids = {device_.index()};
  group_->barrier(options)->wait();
}

PendingCollective Communicator::start_all_reduce(const at::Tensor& tensor, Op op,
                                                 std::string_view purpose, CallSite site) const {
  if (!group_) return {};
  const ScopedLabel label(purpose, site);
  std::vector<at::Tensor> tensors{tensor.detach()};
  return PendingCollective(group_->allreduce(tensors, {.reduceOp = op}));
}

PendingCollective Communicator::start_broadcast(const at::Tensor& tensor, int root,
                                                std::string_view purpose, CallSite site) const {
  if (!group_) return {};
  const ScopedLabel label(purpose, site);
  std::vector<at::Tensor> tensors{tensor.detach()};
  return PendingCollective(group_->broadcast(tensors, {.rootRank = root}));
}

// LibTorch 2.13 renames these two collectives, but only the old names are in every release.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

PendingCollective Communicator::start_all_gather(const at::Tensor& all, const at::Tensor& own,
                                                 std::string_view purpose, CallSite site) const {
  at::Tensor output = all.detach().view({-1});
  at::Tensor input = own.detach().view({-1});
  if (world_size() == 1) return copied(output, input);
  const ScopedLabel label(purpose, site);
  return PendingCollective(group_->_allgather_base(output, input));
}

PendingCollective Communicator::start_reduce_scatter(const at::Tensor& own, const at::Tensor& all,
                                                     std::string_view purpose,
                                                     CallSite site) const {
  at::Tensor output = own.detach().view({-1});
  at::Tensor input = all.detach().view({-1});
  if (world_size() == 1) return copied(output, input);
  const ScopedLabel label(purpose, site);
  return PendingCollective(group_->_reduce_scatter_base(output, input));
}

#pragma GCC diagnostic pop

void Communicator::all_reduce(const at::Tensor& tensor, Op op, std::string_view purpose,
                              CallSite site) const {
  start_all_reduce(tensor, op, purpose, site).wait();
}

void Communicator::broadcast(const at::Tensor& tensor, int root, std::string_view purpose,
                             CallSite site) const {
  start_broadcast(tensor, root, purpose, site).wait();
}

std::vector<at::Tensor> Communicator::all_gather(const at::Tensor& tensor, std::string_view purpose,
                                                 CallSite site) const {
  if (!group_) return {tensor.detach().clone()};
  const ScopedLabel label(purpose, site);
  std::vector<at::Tensor> inputs{tensor.detach().contiguous()};
  std::vector<std::vector<at::Tensor>> outputs{empty_like_each(inputs[0], world_size())};
  group_->allgather(outputs, inputs)->wait();
  return outputs[0];
}

std::vector<double> Communicator::reduce_numbers(const std::vector<double>& numbers, Op op,
                                                 std::string_view purpose, CallSite site) const {
  if (!group_) return numbers;
  at::Tensor tensor = at::tensor(numbers, at::kDouble).to(transport_device_);
  all_reduce(tensor, op, purpose, site);
  tensor = tensor.cpu();
  const auto* first = tensor.data_ptr<double>();
  return {first, first + tensor.numel()};
}

bool Communicator::all_equal(std::string_view text, std::string_view purpose, CallSite site) const {
  const uint64_t hash = internal::Digest().add(text).value();
  const auto high = static_cast<double>(hash >> 32U);
  const auto low = static_cast<double>(hash & 0xffffffffU);
  const std::vector<double> extremes =
      reduce_numbers({high, -high, low, -low}, Op::MAX, purpose, site);
  return extremes[0] == -extremes[1] && extremes[2] == -extremes[3];
}

std::string Communicator::broadcast_text(std::string_view text, int root, std::string_view purpose,
                                         CallSite site) const {
  if (!group_) return std::string(text);
  // Most texts are a name or a verdict, and travel with their length.
  constexpr size_t kHeadBytes = 248;
  if (rank() != root) text = {};
  const auto from_root = [&](std::string_view bytes, size_t size) {
    const at::Tensor tensor = tensor_of(bytes, static_cast<int64_t>(size)).to(transport_device_);
    broadcast(tensor, root, purpose, site);
    return std::string(bytes_of(tensor.cpu()));
  };
  const std::string head =
      from_root(with_length(text.substr(0, kHeadBytes), text.size()), kLengthBytes + kHeadBytes);
  const uint64_t size = length_in(head);
  if (size <= kHeadBytes) return head.substr(kLengthBytes, size);
  return from_root(text, size);
}

c10::IValue Communicator::broadcast_value(const c10::IValue& value, int root,
                                          std::string_view purpose, CallSite site) const {
  return internal::read_archive(
      broadcast_text(rank() == root ? to_bytes(value) : "", root, purpose, site));
}

at::Tensor Communicator::padded_bytes(const c10::IValue& value, std::string_view purpose,
                                      CallSite site) const {
  std::string bytes = to_bytes(value);
  bytes = with_length(bytes, bytes.size());
  const double longest =
      reduce_numbers({static_cast<double>(bytes.size())}, Op::MAX, purpose, site).front();
  return tensor_of(bytes, static_cast<int64_t>(longest)).to(transport_device_);
}

std::vector<c10::IValue> Communicator::gather_values(const c10::IValue& value, int root,
                                                     std::string_view purpose,
                                                     CallSite site) const {
  std::vector<at::Tensor> inputs{padded_bytes(value, purpose, site)};
  if (!group_) return decode(inputs);
  const ScopedLabel label(purpose, site);
  std::vector<std::vector<at::Tensor>> outputs;
  if (rank() == root) outputs.push_back(empty_like_each(inputs[0], world_size()));
  group_->gather(outputs, inputs, {.rootRank = root})->wait();
  return outputs.empty() ? std::vector<c10::IValue>() : decode(outputs[0]);
}

std::vector<c10::IValue> Communicator::all_gather_values(const c10::IValue& value,
                                                         std::string_view purpose,
                                                         CallSite site) const {
  return decode(all_gather(padded_bytes(value, purpose, site), purpose, site));
}

}  // namespace lockstep

#include "lockstep/framework/strategies/internal/pipe.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {
namespace {

// A header is the number of dimensions (-1 if undefined), the dtype, requires_grad and the sizes.
constexpr int64_t kFixedFields = 3;
constexpr int64_t kMostDimensions = 13;

using Move = std::function<void(std::vector<at::Tensor>)>;

at::Tensor header_of(const at::Tensor& tensor) {
  std::vector<int64_t> fields{-1};
  if (tensor.defined()) {
    if (tensor.dim() > kMostDimensions) {
      throw Error(fmt::format("A tensor between pipeline stages can have {} dimensions, not {}.",
                              kMostDimensions, tensor.dim()));
    }
    fields = {tensor.dim(), static_cast<int64_t>(tensor.scalar_type()),
              tensor.requires_grad() ? 1 : 0};
    fields.insert(fields.end(), tensor.sizes().begin(), tensor.sizes().end());
  }
  fields.resize(kFixedFields + kMostDimensions);
  return at::tensor(fields, at::kLong);
}

void give(const at::Tensor& tensor, const Communicator& ranks, const Move& move) {
  move({header_of(tensor).to(ranks.transport_device())});
  if (tensor.defined()) move({tensor.detach().to(ranks.transport_device()).contiguous()});
}

at::Tensor take(const Communicator& ranks, const Move& move) {
  at::Tensor header = header_of({}).to(ranks.transport_device());
  move({header});
  header = header.cpu();
  const at::IntArrayRef fields(header.data_ptr<int64_t>(), header.numel());
  if (fields[0] < 0) return {};
  const at::Tensor tensor =
      at::empty(fields.slice(kFixedFields, fields[0]),
                at::dtype(static_cast<at::ScalarType>(fields[1])).device(ranks.transport_device()));
  move({tensor});
  return tensor.to(ranks.device()).set_requires_grad(fields[2] != 0);
}

}  // namespace

void Pipe::send(const at::Tensor& tensor, int to, std::string_view purpose, CallSite site) const {
  const ScopedLabel label(purpose, site);
  give(tensor, stages_, [&](auto one) { stages_.process_group()->send(one, to, 0)->wait(); });
}

at::Tensor Pipe::receive(int from, std::string_view purpose, CallSite site) const {
  const ScopedLabel label(purpose, site);
  return take(stages_, [&](auto one) { stages_.process_group()->recv(one, from, 0)->wait(); });
}

at::Tensor Pipe::broadcast(const at::Tensor& tensor, int root, std::string_view purpose,
                           CallSite site) const {
  const Move move = [&](const auto& one) { stages_.broadcast(one[0], root, purpose, site); };
  if (stages_.rank() != root) return take(stages_, move);
  give(tensor, stages_, move);
  return tensor.detach().set_requires_grad(tensor.requires_grad());
}

}  // namespace lockstep::internal

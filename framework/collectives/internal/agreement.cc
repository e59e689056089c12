#include "lockstep/framework/collectives/internal/agreement.h"

#include <ATen/ATen.h>

#include "lockstep/framework/state/internal/deferred.h"

namespace lockstep::internal {

std::optional<Difference> first_difference(const std::string& text, const Communicator& ranks,
                                           std::string_view purpose, CallSite site) {
  if (ranks.all_equal(text, purpose, site)) return std::nullopt;
  const std::string first = ranks.broadcast_text(text, 0, purpose, site);
  const double vote = text == first ? ranks.world_size() : ranks.rank();
  const auto odd =
      static_cast<int>(ranks.reduce_numbers({vote}, Communicator::Op::MIN, purpose, site)[0]);
  return Difference{first, odd, ranks.broadcast_text(text, odd, purpose, site)};
}

State union_across(const State& own, const Communicator& ranks, std::string_view purpose,
                   CallSite site) {
  State all;
  for (const c10::IValue& value : ranks.gather_values(own.value(), 0, purpose, site)) {
    const State theirs(value);
    for (const std::string& key : theirs.keys()) {
      if (!all.contains(key)) all.set(key, theirs.get<c10::IValue>(key));
    }
  }
  return State(ranks.broadcast_value(all.value(), 0, purpose, site));
}

at::Tensor send_to_rank_zero(const at::Tensor& tensor, at::IntArrayRef sizes, int owner,
                             const Communicator& ranks, std::string_view purpose, CallSite site) {
  if (owner == 0 && ranks.rank() == 0) return tensor.detach();
  const at::ScalarType dtype = tensor.scalar_type();
  return fetch_or_defer(sizes, dtype, [=, sizes = sizes.vec()]() -> at::Tensor {
    if (owner == 0 || (ranks.rank() != 0 && ranks.rank() != owner)) return {};
    const ScopedLabel label(purpose, site);
    if (ranks.rank() == owner) {
      std::vector<at::Tensor> sent{tensor.detach().to(ranks.transport_device()).contiguous()};
      ranks.process_group()->send(sent, 0, 0)->wait();
      return {};
    }
    std::vector<at::Tensor> received{
        at::empty(sizes, at::dtype(dtype).device(ranks.transport_device()))};
    ranks.process_group()->recv(received, owner, 0)->wait();
    return received[0].cpu();
  });
}

}  // namespace lockstep::internal

#include "lockstep/framework/strategies/internal/mesh/assemble.h"

#include <ATen/ATen.h>

#include "lockstep/framework/state/internal/deferred.h"

namespace lockstep::internal {
namespace {

/// Copies what the part has of the rows from `first_row` on.
void fill_rows(const at::Tensor& rows, int64_t first_row, const Part& part,
               const at::Tensor& values) {
  int64_t offset = 0;
  for (Box box : part.boxes()) {
    const at::Tensor own =
        values.narrow(0, offset, c10::multiply_integers(box.sizes)).view(box.sizes);
    offset += own.numel();
    const int64_t begin = std::max(box.offsets[0], first_row);
    const int64_t end = std::min(box.offsets[0] + box.sizes[0], first_row + rows.size(0));
    if (begin >= end) continue;
    const at::Tensor shared = own.narrow(0, begin - box.offsets[0], end - begin);
    box.offsets[0] = begin - first_row;
    box.sizes[0] = end - begin;
    box.of(rows).copy_(shared);
  }
}

// One rank gives each element and the others give zeros, so a sum of the bits is exact. No rank
// need know what the others hold, and the number of collectives does not grow with the world.
at::Tensor assemble(Part part, const at::Tensor& given, std::optional<at::Device> everywhere,
                    const Communicator& ranks, std::string_view purpose) {
  constexpr int64_t kPieceElements = 1 << 19;
  const at::NoGradGuard no_grad;
  const ScopedLabel label(purpose, {});
  const std::vector<int64_t> shape = part.whole;
  if (shape.empty()) part.whole = {1}, part.block = {{0}, {1}};
  const at::Tensor values = given.detach().reshape({-1});
  const auto options = at::dtype(values.scalar_type());
  const bool receives = everywhere || ranks.rank() == 0;
  at::Tensor whole;
  if (receives) whole = at::empty(part.whole, options.device(everywhere.value_or(at::kCPU)));

  std::vector<int64_t> sizes = part.whole;
  const int64_t width = c10::multiply_integers(sizes.begin() + 1, sizes.end());
  for (int64_t row = 0; width > 0 && row < part.whole[0]; row += sizes[0]) {
    sizes[0] = std::min(std::max<int64_t>(kPieceElements / width, 1), part.whole[0] - row);
    const at::Tensor rows = at::zeros(sizes, options.device(ranks.transport_device()));
    if (part.first) fill_rows(rows, row, part, values);
    std::vector<at::Tensor> bits{rows.view({-1}).view(rows.itemsize() < 4 ? at::kByte : at::kInt)};
    if (everywhere) {
      ranks.all_reduce(bits[0], Communicator::Op::SUM, purpose, {});
    } else {
      ranks.process_group()->reduce(bits)->wait();
    }
    if (receives) whole.narrow(0, row, sizes[0]).copy_(rows);
  }
  return receives && shape.empty() ? whole.resize_({}) : whole;
}

}  // namespace

at::Tensor assemble_everywhere(const Part& part, const at::Tensor& values, at::Device device,
                               const Communicator& ranks, std::string_view purpose) {
  return assemble(part, values, device, ranks, purpose);
}

at::Tensor assemble_on_rank_zero(const Part& part, const at::Tensor& values,
                                 const Communicator& ranks, std::string_view purpose) {
  if (ranks.world_size() == 1) return values.detach().reshape(part.whole);
  return fetch_or_defer(part.whole, values.scalar_type(),
                        [=] { return assemble(part, values, std::nullopt, ranks, purpose); });
}

}  // namespace lockstep::internal

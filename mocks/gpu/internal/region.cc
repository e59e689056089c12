#include "lockstep/mocks/gpu/internal/region.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace lockstep::test::gpu_internal {
namespace {

using Runs = std::vector<std::pair<int64_t, int64_t>>;

/// Appends the stretches of adjacent bytes. The dimensions go from the widest stride to the least.
void add_runs(c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t start, Runs& runs) {
  if (sizes.size() == 1) return void(runs.emplace_back(start, start + sizes[0]));
  for (int64_t i = 0; i < sizes[0]; ++i)
    add_runs(sizes.slice(1), strides.slice(1), start + i * strides[0], runs);
}

}  // namespace

Region::Region(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const auto width = static_cast<int64_t>(impl.dtype().itemsize());
  begin_ = impl.storage_offset() * width;
  end_ = begin_ + impl.numel() * width;
  if (empty() || impl.is_non_overlapping_and_dense()) return;

  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dimensions;  // Stride and size.
  end_ = begin_ + width;
  for (int64_t i = 0; i < impl.dim(); ++i) {
    const int64_t reach = (impl.sizes()[i] - 1) * impl.strides()[i] * width;
    if (reach > 0) dimensions.emplace_back(impl.strides()[i] * width, impl.sizes()[i]);
    end_ += reach;
  }
  std::ranges::sort(dimensions, std::greater());
  int64_t run = width;
  for (; !dimensions.empty() && dimensions.back().first <= run; dimensions.pop_back())
    run += dimensions.back().first * (dimensions.back().second - 1);
  if (dimensions.empty()) return;

  Layout layout;
  dimensions.emplace_back(1, run);
  for (const auto& [stride, size] : dimensions) {
    layout.strides.push_back(stride);
    layout.sizes.push_back(size);
  }
  gaps_ = std::make_shared<const Layout>(std::move(layout));
}

bool Region::shares_a_byte(const Region& other) const {
  if (contains(other) || other.contains(*this)) return true;
  const auto runs_of = [](const Region& region) {
    if (!region.gaps_) return Runs{{region.begin_, region.end_}};
    Runs runs;
    add_runs(region.gaps_->sizes, region.gaps_->strides, region.begin_, runs);
    std::ranges::sort(runs);
    return runs;
  };
  const Runs own = runs_of(*this);
  const Runs others = runs_of(other);
  for (auto one = own.begin(), two = others.begin(); one != own.end() && two != others.end();) {
    if (one->first < two->second && two->first < one->second) return true;
    ++(one->second <= two->first ? one : two);
  }
  return false;
}

}  // namespace lockstep::test::gpu_internal

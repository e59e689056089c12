// The bytes of a storage that one access touches.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::test::gpu_internal {

class Region {
 public:
  /// The first `bytes` of a storage.
  explicit Region(int64_t bytes) : end_(bytes) {}
  explicit Region(const at::Tensor& tensor);

  bool empty() const { return begin_ == end_; }
  /// Exact, also for two views that interleave, as the columns of a matrix do.
  bool overlaps(const Region& other) const {
    return begin_ < other.end_ && other.begin_ < end_ &&
           ((!gaps_ && !other.gaps_) || shares_a_byte(other));
  }
  /// May say no for a region with gaps that does.
  bool contains(const Region& other) const {
    if (!gaps_) return begin_ <= other.begin_ && other.end_ <= end_;
    return other.gaps_ && begin_ == other.begin_ && *gaps_ == *other.gaps_;
  }

 private:
  /// In bytes, from the widest stride to a stride of 1.
  struct Layout {
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    bool operator==(const Layout&) const = default;
  };

  bool shares_a_byte(const Region& other) const;

  int64_t begin_ = 0;
  int64_t end_ = 0;
  std::shared_ptr<const Layout> gaps_;  ///< Null if it has every byte in between.
};

}  // namespace lockstep::test::gpu_internal

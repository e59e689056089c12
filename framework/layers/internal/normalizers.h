// The two numbers that a cross entropy needs of each row of scores.
#pragma once

#include <utility>

#include <ATen/core/Tensor.h>

namespace lockstep::internal {

/// Each row's logsumexp, and its score at `places`, in at least float32. Both passes take a few
/// rows at a time, and only `scores` is kept between them: with a large vocabulary, copies of them
/// in float32 would be most of a GPU's memory.
std::pair<at::Tensor, at::Tensor> normalizers_and_picks(const at::Tensor& scores,
                                                        const at::Tensor& places);

}  // namespace lockstep::internal

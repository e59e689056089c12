#include "lockstep/framework/state/part.h"

#include <ATen/ATen.h>

namespace lockstep {
namespace {

/// Adds the boxes of the elements [begin, end) of `box`, whose dimensions before `dim` have size 1.
void add_boxes(Box box, size_t dim, int64_t begin, int64_t end, std::vector<Box>& boxes) {
  if (begin >= end) return;
  if (dim == box.sizes.size()) return boxes.push_back(std::move(box));
  const int64_t row = c10::multiply_integers(box.sizes.begin() + dim + 1, box.sizes.end());
  const auto rows = [&](int64_t first, int64_t count) {
    Box some = box;
    some.offsets[dim] += first;
    some.sizes[dim] = count;
    return some;
  };
  const int64_t first_whole = (begin + row - 1) / row;
  const int64_t end_whole = end / row;
  if (first_whole > end_whole) {
    return add_boxes(rows(end_whole, 1), dim + 1, begin % row, end % row, boxes);
  }
  if (begin % row != 0) add_boxes(rows(first_whole - 1, 1), dim + 1, begin % row, row, boxes);
  if (end_whole > first_whole) boxes.push_back(rows(first_whole, end_whole - first_whole));
  add_boxes(rows(end_whole, 1), dim + 1, 0, end % row, boxes);
}

}  // namespace

at::Tensor Box::of(const at::Tensor& tensor) const {
  at::Tensor view = tensor;
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    if (sizes[dim] != view.size(dim)) view = view.narrow(dim, offsets[dim], sizes[dim]);
  }
  return view;
}

Part Part::all_of(at::IntArrayRef whole) {
  return {.whole = whole.vec(),
          .block = {std::vector<int64_t>(whole.size()), whole.vec()},
          .end = c10::multiply_integers(whole)};
}

Part Part::none_of(at::IntArrayRef whole) {
  Part part = all_of(whole);
  part.end = 0;
  return part;
}

std::vector<Box> Part::boxes() const {
  std::vector<Box> boxes;
  add_boxes(block, 0, begin, end, boxes);
  return boxes;
}

at::Tensor Part::cut_from(const at::Tensor& tensor) const {
  std::vector<at::Tensor> runs;
  for (const Box& box : boxes()) runs.push_back(box.of(tensor).reshape({-1}));
  if (runs.empty()) return at::empty({0}, tensor.options());
  return runs.size() == 1 ? runs.front() : at::cat(runs);
}

}  // namespace lockstep

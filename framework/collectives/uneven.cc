#include "lockstep/framework/collectives/uneven.h"

#include <algorithm>
#include <span>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"

namespace lockstep {
namespace {

// A rank sends one parcel of bytes: a manifest of 64-bit words, and then its tensors. For each
// tensor the manifest has a dtype, a number of dimensions and the sizes.
using Manifest = std::vector<int64_t>;

// Walks through a parcel, in which every tensor starts at an offset that suits any dtype.
class Parcel {
 public:
  static int64_t room_for(int64_t bytes) {
    constexpr int64_t kAlignment = 16;
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  explicit Parcel(at::Tensor bytes) : bytes_(std::move(bytes)) {}

  at::Tensor next(at::ScalarType dtype, at::IntArrayRef shape) {
    const auto size = static_cast<int64_t>(c10::multiply_integers(shape) * c10::elementSize(dtype));
    const at::Tensor slot = bytes_.narrow(0, offset_, size);
    offset_ += room_for(size);
    return slot.view(dtype).view(shape);
  }

 private:
  at::Tensor bytes_;
  int64_t offset_ = 0;
};

Manifest manifest_of(const std::vector<at::Tensor>& tensors) {
  Manifest manifest;
  for (const at::Tensor& tensor : tensors) {
    const at::IntArrayRef shape = tensor.defined() ? tensor.sizes() : at::IntArrayRef();
    manifest.push_back(
        static_cast<int64_t>(tensor.defined() ? tensor.scalar_type() : at::ScalarType::Undefined));
    manifest.push_back(std::ssize(shape));
    manifest.insert(manifest.end(), shape.begin(), shape.end());
  }
  return manifest;
}

std::vector<at::Tensor> unpack(const at::Tensor& bytes, std::span<const int64_t> manifest) {
  Parcel parcel(bytes);
  parcel.next(at::kLong, {std::ssize(manifest)});
  std::vector<at::Tensor> tensors;
  while (!manifest.empty()) {
    const auto dtype = static_cast<at::ScalarType>(manifest[0]);
    const at::IntArrayRef shape(manifest.data() + 2, manifest[1]);
    tensors.push_back(dtype == at::ScalarType::Undefined ? at::Tensor()
                                                         : parcel.next(dtype, shape));
    manifest = manifest.subspan(2 + shape.size());
  }
  return tensors;
}

}  // namespace

std::vector<std::vector<at::Tensor>> all_gather_lists(const Communicator& ranks,
                                                      const std::vector<at::Tensor>& tensors,
                                                      std::string_view purpose, CallSite site) {
  const Manifest manifest = manifest_of(tensors);
  int64_t size = Parcel::room_for(std::ssize(manifest) * sizeof(int64_t));
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) size += Parcel::room_for(tensor.numel() * tensor.element_size());
  }
  const at::Tensor own_lengths =
      at::tensor({std::ssize(manifest), size}, at::kLong).to(ranks.transport_device());
  const at::Tensor lengths = at::stack(ranks.all_gather(own_lengths, purpose, site)).cpu();
  const at::Tensor longest = lengths.amax(0);
  if (longest[0].item<int64_t>() == 0) return std::vector<std::vector<at::Tensor>>(lengths.size(0));

  const at::Tensor bytes =
      at::zeros({longest[1].item<int64_t>()}, own_lengths.options().dtype(at::kByte));
  Parcel parcel(bytes);
  parcel.next(at::kLong, {std::ssize(manifest)}).copy_(at::tensor(manifest, at::kLong));
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) parcel.next(tensor.scalar_type(), tensor.sizes()).copy_(tensor.detach());
  }
  const std::vector<at::Tensor> parcels = ranks.all_gather(bytes, purpose, site);

  // One copy brings every manifest to the host.
  std::vector<at::Tensor> heads;
  heads.reserve(parcels.size());
  const auto most_words = longest[0].item<int64_t>();
  for (const at::Tensor& each : parcels)
    heads.push_back(Parcel(each).next(at::kLong, {most_words}));
  const at::Tensor manifests = at::stack(heads).cpu();

  const auto own = std::ranges::find_if(tensors, &at::Tensor::defined);
  const at::Device device = own != tensors.end() ? own->device() : ranks.device();
  const auto lengths_of = lengths.accessor<int64_t, 2>();
  std::vector<std::vector<at::Tensor>> lists;
  lists.reserve(parcels.size());
  for (int rank = 0; rank < ranks.world_size(); ++rank) {
    const std::span words(manifests.data_ptr<int64_t>() + rank * most_words, lengths_of[rank][0]);
    lists.push_back(unpack(parcels[rank].narrow(0, 0, lengths_of[rank][1]).to(device), words));
  }
  return lists;
}

std::vector<at::Tensor> all_gather_uneven(const Communicator& ranks, const at::Tensor& tensor,
                                          std::string_view purpose, CallSite site) {
  std::vector<at::Tensor> tensors;
  for (const auto& list : all_gather_lists(ranks, {tensor}, purpose, site)) {
    tensors.push_back(list.at(0));
  }
  return tensors;
}

Padded all_gather_padded(const Communicator& ranks, const at::Tensor& tensor,
                         const at::Scalar& padding, std::string_view purpose, CallSite site) {
  const std::vector<at::Tensor> parts = all_gather_uneven(ranks, tensor, purpose, site);
  Padded padded{.shapes = std::vector<std::vector<int64_t>>(parts.size())};
  const auto first = std::ranges::find_if(parts, &at::Tensor::defined);
  if (first == parts.end()) return padded;

  const auto describe = [&](size_t rank) {
    return fmt::format("rank {} has {}{}", rank,
                       c10::getDtypeNames(parts[rank].scalar_type()).first,
                       parts[rank].sizes().vec());
  };
  std::vector<int64_t> whole(first->dim());
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    const at::Tensor& part = parts[rank];
    if (!part.defined()) continue;
    if (part.dim() == 0) throw Error(fmt::format("Padding needs rows, but {}.", describe(rank)));
    if (part.dim() != first->dim() || part.dtype() != first->dtype()) {
      throw Error(
          fmt::format("Padding needs one dtype and one number of dimensions, but {} and {}.",
                      describe(first - parts.begin()), describe(rank)));
    }
    padded.shapes[rank] = part.sizes().vec();
    whole[0] += part.size(0);
    for (int64_t d = 1; d < part.dim(); ++d) whole[d] = std::max(whole[d], part.size(d));
  }

  padded.values = at::full(whole, padding, first->options());
  int64_t row = 0;
  for (const at::Tensor& part : parts) {
    if (!part.defined()) continue;
    padded.values.as_strided(part.sizes(), padded.values.strides(), row * padded.values.stride(0))
        .copy_(part);
    row += part.size(0);
  }
  return padded;
}

}  // namespace lockstep

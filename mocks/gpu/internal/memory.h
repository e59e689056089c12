// The memory of virtual GPUs. Each GPU storage stands in front of a CPU storage, its host storage,
// that owns the bytes. Crossing between the two, either way, copies nothing.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include "lockstep/mocks/gpu/internal/process.h"

namespace lockstep::test::gpu_internal {

/// Allocates on the calling thread's current device, and answers at::accelerator's memory queries.
c10::Allocator* device_allocator();

c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

/// The process and GPU that a GPU storage is charged to.
Context& context_of(const c10::Storage& gpu);

/// Checks and remembers an access to a GPU storage, as Races::note does. One that names no stream
/// is on the current one.
void note_access(const c10::Storage& gpu, Access access);
/// The collectives that have yet to write their values to the tensor.
Mark unwritten(const at::Tensor& gpu);
/// Once freed, the memory is not used again before the stream has done what it then holds.
void record_stream(const c10::DataPtr& data, Stream& stream);
void record_stream(const c10::DataPtr& data, c10::Stream stream);

/// The host storage behind a GPU storage. It is not resizable, since that would move the bytes.
c10::Storage host_storage(const c10::Storage& gpu);

/// A GPU storage in front of `host`, which nothing else may use afterwards.
c10::Storage adopt_storage(c10::Storage host, Context& context);

/// Copies the bytes to `host`, which is as large, and keeps them there from now on. False for
/// memory that no GPU has allocated.
bool move_to_host_storage(const c10::Storage& gpu, c10::Storage host);

/// Lets a CPU kernel grow the host storage, until `stop_growth`.
void allow_growth(const c10::Storage& gpu);
/// Charges for what the host storage has gained, and extends the GPU storage over it.
void charge_growth(const c10::Storage& gpu);
/// Points the GPU storage at wherever its bytes are now, and gives up any growth that was not
/// charged. Does not throw.
void stop_growth(const c10::Storage& gpu);

/// The dispatch keys that change what a tensor's bytes mean.
inline constexpr c10::DispatchKeySet kLazyValueKeys({c10::DispatchKey::Conjugate,
                                                     c10::DispatchKey::Negative,
                                                     c10::DispatchKey::ZeroTensor});

/// A tensor outside autograd that reads `storage` as `like` reads its own.
at::Tensor tensor_over(c10::Storage storage, const at::Tensor& like);

}  // namespace lockstep::test::gpu_internal

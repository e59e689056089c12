// Makes a process group of a c10d backend, as a host of your own must.
#pragma once

#include "lockstep/framework/host/host.h"

namespace lockstep {

/// A group whose collectives all go to `backend`, whatever device their tensors are on.
ProcessGroupPtr make_process_group(const c10::intrusive_ptr<c10d::Backend>& backend,
                                   c10::intrusive_ptr<c10d::Store> store = nullptr);

}  // namespace lockstep

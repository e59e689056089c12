// Shorthands for this project's tests of streams and events.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gmock/gmock.h>

#include "lockstep/testing/matchers.h"

namespace lockstep::test {

inline c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// A new one, which starts after what the current stream holds.
inline c10::Stream side_stream(at::Device device) {
  const c10::Stream side =
      c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  c10::Event start(device.type());
  start.record(current_stream(device));
  start.block(side);
  return side;
}

inline c10::Event event_on(const c10::Stream& stream) {
  c10::Event event(stream.device_type());
  event.record(stream);
  return event;
}

inline ::testing::Matcher<const Report&> CompletedWithoutFindings() {
  return ::testing::AllOf(Completed(),
                          ::testing::Field("findings", &Report::findings, ::testing::IsEmpty()));
}

}  // namespace lockstep::test

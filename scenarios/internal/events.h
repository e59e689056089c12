// The `events` section of a scenario, as the events of testing/events.h.
#pragma once

#include <vector>

#include "lockstep/mocks/guests/internal/faults.h"
#include "lockstep/scenarios/internal/document.h"
#include "lockstep/testing/events.h"

namespace lockstep::test::internal {

/// Throws ScenarioError for an event that lacks a key, or names a signal or device that there
/// cannot be.
std::vector<Event> read_events(const Document& document);

/// The same for a program that is not the Trainer. Throws ScenarioError for an event that needs
/// that.
std::vector<guests::Fault> read_faults(const Document& document);

}  // namespace lockstep::test::internal

// The optimizer and the scheduler that a scenario's `model` section describes.
#pragma once

#include "lockstep/framework/module/module.h"
#include "lockstep/scenarios/internal/schema.h"

namespace lockstep::test::internal {

Optimizers make_optimizers(const Json& model, const Module& module);

}  // namespace lockstep::test::internal

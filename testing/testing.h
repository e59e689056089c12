// Everything that a test of a training program needs.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "lockstep/framework/lockstep.h"
#include "lockstep/mocks/fakes.h"
#include "lockstep/mocks/mock_host.h"
#include "lockstep/mocks/sim/faults.h"
#include "lockstep/testing/equivalence.h"
#include "lockstep/testing/events.h"
#include "lockstep/testing/free_port.h"
#include "lockstep/testing/gates.h"
#include "lockstep/testing/matchers.h"
#include "lockstep/testing/metric_checker.h"
#include "lockstep/testing/pool.h"
#include "lockstep/testing/ranks.h"
#include "lockstep/testing/run.h"
#include "lockstep/testing/scratch_folder.h"
#include "lockstep/testing/toys.h"

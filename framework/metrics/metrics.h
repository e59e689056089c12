// Every metric, and the means to write and combine them.
#pragma once

#include "lockstep/framework/metrics/aggregation.h"
#include "lockstep/framework/metrics/classification.h"
#include "lockstep/framework/metrics/composition.h"
#include "lockstep/framework/metrics/metric.h"
#include "lockstep/framework/metrics/perplexity.h"
#include "lockstep/framework/metrics/ranking.h"
#include "lockstep/framework/metrics/regression.h"

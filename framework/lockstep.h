// Everything that a training program needs.
#pragma once

#include <torch/torch.h>

#include "lockstep/framework/callbacks/early_stopping.h"
#include "lockstep/framework/callbacks/model_checkpoint.h"
#include "lockstep/framework/callbacks/model_summary.h"
#include "lockstep/framework/callbacks/monitors.h"
#include "lockstep/framework/callbacks/progress_bar.h"
#include "lockstep/framework/callbacks/throughput_monitor.h"
#include "lockstep/framework/checkpoint/weights.h"
#include "lockstep/framework/data/seed.h"
#include "lockstep/framework/data/torch_dataset.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/notes.h"
#include "lockstep/framework/loggers/csv_logger.h"
#include "lockstep/framework/loggers/tensorboard_logger.h"
#include "lockstep/framework/metrics/metrics.h"
#include "lockstep/framework/module/sequential.h"
#include "lockstep/framework/optim/schedulers.h"
#include "lockstep/framework/optim/zero_redundancy_optimizer.h"
#include "lockstep/framework/strategies/ddp_strategy.h"
#include "lockstep/framework/strategies/sync_batch_norm.h"
#include "lockstep/framework/trainer/trainer.h"
#include "lockstep/framework/version.h"

// Shows, on rank 0, how far the current loop has come, its rate and the time left:
//
//   Epoch 2  [########............]  40/100  12.5 batch/s  0:05 left  loss=0.231
//
// On a terminal the line is redrawn. Elsewhere, as in a job's log, plain lines are printed.
#pragma once

#include <chrono>

#include "lockstep/framework/callbacks/callback.h"

namespace lockstep {

/// Showing logged values waits for the device, so it happens no more often than this.
struct ProgressBarOptions {
  std::chrono::milliseconds terminal_interval{200};
  std::chrono::milliseconds line_interval{30000};
};

class ProgressBar : public Callback {
 public:
  explicit ProgressBar(ProgressBarOptions options = {}) : options_(options) {}

  Turn turn() const override { return Turn::kAfterModule; }

  void on_train_epoch_start() override;
  void on_train_batch_end(const at::Tensor& /*loss*/, const Batch& /*batch*/,
                          int64_t index) override {
    advance(training_, index);
  }
  void on_train_epoch_end() override { show(training_, /*last=*/true); }

  void on_validation_start() override { evaluation_ = start("Validation"); }
  void on_validation_batch_end(const Batch& /*batch*/, int64_t index) override {
    advance(evaluation_, index);
  }
  void on_validation_end() override {
    if (job().stage() != Stage::kFit) show(evaluation_, /*last=*/true);
  }

  void on_test_start() override { evaluation_ = start("Test"); }
  void on_test_batch_end(const Batch& /*batch*/, int64_t index) override {
    advance(evaluation_, index);
  }
  void on_test_end() override { show(evaluation_, /*last=*/true); }

  void on_predict_start() override { evaluation_ = start("Prediction"); }
  void on_predict_batch_end(const Batch& /*outputs*/, const Batch& /*batch*/,
                            int64_t index) override {
    advance(evaluation_, index);
  }
  void on_predict_end() override { show(evaluation_, /*last=*/true); }

 private:
  struct Bar {
    std::string title;
    std::chrono::nanoseconds started{};
    int64_t timed = 0;  ///< Batches since `started`: fewer than `done` after resuming.
    int64_t done = 0;
    std::optional<int64_t> total;
  };

  Bar start(std::string title);
  void advance(Bar& bar, int64_t index);
  void show(const Bar& bar, bool last);

  ProgressBarOptions options_;
  Bar training_;
  Bar evaluation_;
  std::chrono::nanoseconds shown_at_{};
  bool terminal_ = false;
};

}  // namespace lockstep

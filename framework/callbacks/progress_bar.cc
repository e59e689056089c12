#include "lockstep/framework/callbacks/progress_bar.h"

#include <cmath>

#include <fmt/format.h>

#include "lockstep/framework/host/host.h"

namespace lockstep {
namespace {

std::string format_clock(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

ProgressBar::Bar ProgressBar::start(std::string title) {
  terminal_ = current_host().prints_to_terminal();
  shown_at_ = current_host().now();
  return {.title = std::move(title), .started = shown_at_};
}

void ProgressBar::on_train_epoch_start() {
  training_ = start(fmt::format("Epoch {}", job().current_epoch()));
  training_.done = job().progress().batch;
}

void ProgressBar::advance(Bar& bar, int64_t index) {
  if (!job().is_global_zero()) return;
  ++bar.timed;
  bar.done = index + 1;
  bar.total = job().num_batches();
  const auto interval = terminal_ ? options_.terminal_interval : options_.line_interval;
  if (current_host().now() - shown_at_ >= interval) show(bar, /*last=*/false);
}

void ProgressBar::show(const Bar& bar, bool last) {
  if (!job().is_global_zero()) return;
  shown_at_ = current_host().now();
  std::string line = bar.title;
  if (terminal_ && bar.total > 0) {
    constexpr int64_t kWidth = 20;
    line += fmt::format("  [{:.<{}}]", std::string(kWidth * bar.done / *bar.total, '#'), kWidth);
  }
  line += fmt::format("  {}", bar.done);
  if (bar.total) line += fmt::format("/{}", *bar.total);

  const double seconds = std::chrono::duration<double>(shown_at_ - bar.started).count();
  if (seconds > 0 && bar.timed > 0) {
    const double rate = static_cast<double>(bar.timed) / seconds;
    line += rate < 1 ? fmt::format("  {:.1f} s/batch", 1 / rate)
                     : fmt::format("  {:.1f} batch/s", rate);
    if (last) {
      line += fmt::format("  in {}", format_clock(seconds));
    } else if (bar.total) {
      line +=
          fmt::format("  {} left", format_clock(static_cast<double>(*bar.total - bar.done) / rate));
    }
  }
  for (const auto& [key, value] : job().progress_bar_metrics()) {
    line += fmt::format("  {}={:.4g}", key, value);
  }
  if (!terminal_) return current_host().print(line + "\n");
  // A line that is redrawn must not wrap, so wrapping is off while it is written.
  current_host().print(last ? "\r\x1b[K" + line + "\n" : "\r\x1b[K\x1b[?7l" + line + "\x1b[?7h");
}

}  // namespace lockstep

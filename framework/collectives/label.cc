#include "lockstep/framework/collectives/label.h"

#include <utility>

namespace lockstep {
namespace {

thread_local Label thread_label;

}  // namespace

const Label& current_label() { return thread_label; }

ScopedLabel::ScopedLabel(std::string_view purpose, CallSite site)
    : previous_(std::exchange(thread_label, {purpose, site})) {}

ScopedLabel::~ScopedLabel() { thread_label = previous_; }

}  // namespace lockstep

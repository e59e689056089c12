#include "lockstep/framework/collectives/label.h"

namespace lockstep {

const Label& current_label() {
  static const Label kNone;
  const Label* label = internal::Inherited<const Label>::current();
  return label != nullptr ? *label : kNone;
}

ScopedLabel::ScopedLabel(std::string_view purpose, CallSite site)
    : label_{purpose, site}, scope_(label_) {}

}  // namespace lockstep

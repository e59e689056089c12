// A dump in JSON, as the same values that a pickle gives.
#pragma once

#include "lockstep/framework/state/internal/plain_data.h"

namespace lockstep::test::internal::recorder {

using lockstep::internal::BadData;
using lockstep::internal::PlainData;
using lockstep::internal::truncated;
using lockstep::internal::unpickle;
using lockstep::internal::Value;

/// The result lives until `data` is used again.
Value parse_json(std::string_view bytes, PlainData& data);

}  // namespace lockstep::test::internal::recorder

// The format of scenario files, as a JSON Schema. The reader takes its keys, types and limits from
// here, so what editors are told cannot drift from what is accepted.
#pragma once

#include <nlohmann/json.hpp>

namespace lockstep::test::internal {

inline constexpr int64_t kMaxTransformerLayers = 4096;
inline constexpr int64_t kMaxTransformerWidth = 1 << 22;  ///< Also of its vocabulary.

using Json = nlohmann::ordered_json;

inline constexpr int kScenarioVersion = 1;

/// Beside the standard keywords it uses:
///   "format"                         "size", "duration" or "rate": text that the reader turns into
///                                    bytes, seconds or bytes a second
///   "x-unquoted"                     a number that is not one if it is in quotes
///   "x-checked-by-job"               a bad value is the job's error and not the file's
///   "x-only-with"                    {key, values}: the key that this one depends on
const Json& scenario_schema();

}  // namespace lockstep::test::internal

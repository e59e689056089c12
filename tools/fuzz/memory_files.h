// What the fuzz targets of weights and checkpoints share.
#pragma once

#include <map>
#include <string>

namespace lockstep::fuzzing {

/// Opens `path` among files that are only in memory. Whatever opens must be readable: each tensor
/// whole, and its second half as the same values.
void open_and_read(const std::map<std::string, std::string>& files, const std::string& path);

/// With the checksums of a zip archive turned off, since no fuzzer would get past them.
std::string without_checksums(std::string archive);

}  // namespace lockstep::fuzzing

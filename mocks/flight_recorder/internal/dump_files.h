// Finds the dumps among files and folders, and reads them on all cores.
#pragma once

#include <filesystem>
#include <vector>

#include "lockstep/mocks/flight_recorder/internal/dump.h"

namespace lockstep::test::internal::recorder {

/// Whether the file exists and starts like a dump.
bool may_be_dump(const std::filesystem::path& file);

/// A file must be a dump. In and below a folder, files count as dumps if their names differ only in
/// the rank from that of one that starts like a dump. Throws IoError, naming each bad file.
std::vector<Dump> read_dumps(const std::vector<std::filesystem::path>& paths);

}  // namespace lockstep::test::internal::recorder

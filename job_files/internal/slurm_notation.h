// The short forms in which Slurm writes lists into variables.
#pragma once

#include <string>
#include <vector>

namespace lockstep::test::launchers {

/// {"n01", "n02", "n04"} gives "n[01-02,04]". The order is kept.
std::string compress_hosts(const std::vector<std::string>& hosts);

/// {2, 2, 2, 1} gives "2(x3),1".
std::string fold_counts(const std::vector<int>& counts);

}  // namespace lockstep::test::launchers

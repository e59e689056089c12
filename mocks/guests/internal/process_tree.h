// The processes below this one, as /proc shows them. Only a subreaper keeps its orphans there.
#pragma once

#include <sys/types.h>

#include <vector>

namespace lockstep::test::guests {

struct Descendant {
  pid_t pid = 0;
  pid_t parent = 0;
  bool computes = false;  ///< Its main thread is on a core, waits for one, or reads the disk.
  bool is_fork = false;   ///< It runs the program of its parent.
  /// It waits for a child, or serves the others as a pipe or a tracker of resources.
  bool is_bystander() const;
};

/// Parents come before their children. Those that have ended are left out.
std::vector<Descendant> descendants();

/// Kills them, and waits until they are gone. `spared` were there before, as a shell's pipes may
/// be.
void end_descendants(const std::vector<Descendant>& spared = {});

}  // namespace lockstep::test::guests

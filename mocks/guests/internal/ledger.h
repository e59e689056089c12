// How much GPU memory is in use, in a file that the supervisor and all its guests map. There is an
// account for each node, and one for each guest.
#pragma once

#include <atomic>
#include <filesystem>
#include <memory>

namespace lockstep::test::guests {

class Ledger {
 public:
  using Counters = std::shared_ptr<std::atomic<int64_t>[]>;  ///< One for each GPU.
  static constexpr int kAccounts = 16384;

  /// Creates the file if there is none. Throws IoError.
  explicit Ledger(const std::filesystem::path& path);

  /// The nodes' accounts come first.
  Counters account(int number) const;
  /// Takes all that a guest holds off its node's account.
  void close(int guest, int node) const;
  /// For a fork, which has copies of its parent's tensors and must not pay them back.
  void detach() const;

 private:
  Counters counters_;
};

}  // namespace lockstep::test::guests

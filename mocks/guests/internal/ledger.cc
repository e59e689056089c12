#include "lockstep/mocks/guests/internal/ledger.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/descriptor.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::guests {
namespace {

constexpr size_t kLedgerBytes = sizeof(int64_t) * Ledger::kAccounts * kMaxGpusPerNode;

}  // namespace

Ledger::Ledger(const std::filesystem::path& path) {
  const lockstep::internal::Descriptor file(
      ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  void* memory =
      file.get() < 0 || ::ftruncate(file.get(), kLedgerBytes) != 0
          ? MAP_FAILED
          : ::mmap(nullptr, kLedgerBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED)
    throw IoError(fmt::format("Cannot map {}: {}.", path.string(), std::strerror(errno)));
  counters_ = {static_cast<std::atomic<int64_t>*>(memory),
               [](std::atomic<int64_t>* first) { ::munmap(first, kLedgerBytes); }};
}

Ledger::Counters Ledger::account(int number) const {
  return {counters_, &counters_[ptrdiff_t{number} * kMaxGpusPerNode]};
}

void Ledger::close(int guest, int node) const {
  for (int gpu = 0; gpu < kMaxGpusPerNode; ++gpu)
    account(node)[gpu] -= account(guest)[gpu].exchange(0);
}

void Ledger::detach() const {
  std::ignore = ::mmap(counters_.get(), kLedgerBytes, PROT_READ | PROT_WRITE,
                       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

}  // namespace lockstep::test::guests

// Keeps the process alive when a mapped file is cut short under it, as `cp` does to the file that it replaces.
//
// Reading a page past the file's new end raises SIGBUS. For a guarded mapping, the handler puts zeros in its place and
// notes the loss. Whoever reads the mapping asks `tripped` before trusting what it computed.
#pragma once

#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <stdexcept>

namespace edge_tta {

class MappingGuard {
 public:
  MappingGuard(uintptr_t start, uintptr_t bytes) {
    [[maybe_unused]] static const bool installed = install();
    for (Slot& slot : slots()) {
      if (!slot.taken.exchange(true)) {
        slot_ = &slot;
        slot.tripped = false;
        slot.bytes = bytes;
        slot.start = start;
        return;
      }
    }
    throw std::runtime_error("too many bundles are open at once");
  }
  MappingGuard(const MappingGuard&) = delete;
  ~MappingGuard() {
    slot_->start = 0;
    slot_->taken = false;
  }

  bool tripped() const { return slot_->tripped; }

 private:
  // A signal handler can take no lock, so the table is fixed and its fields are atomic.
  struct Slot {
    std::atomic<bool> taken, tripped;
    std::atomic<uintptr_t> start, bytes;
  };
  using Slots = Slot[1024];

  static Slots& slots() {
    static Slots table;
    return table;
  }

  static bool install() {
    struct sigaction action = {};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    return sigaction(SIGBUS, &action, &previous_) == 0;
  }

  static void handle(int number, siginfo_t* info, void*) {
    const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
    for (Slot& slot : slots()) {
      const uintptr_t start = slot.start;
      if (info->si_code > 0 && start && address - start < slot.bytes) {
        slot.tripped = true;
        const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        if (mmap(reinterpret_cast<void*>(start), slot.bytes, PROT_READ, flags, -1, 0) != MAP_FAILED) return;
      }
    }
    sigaction(number, &previous_, nullptr);  // not ours: it goes to whoever would have had it
    raise(number);
  }

  static inline struct sigaction previous_;
  Slot* slot_ = nullptr;
};

}  // namespace edge_tta

// Worker threads and their scratch memory. One pool serves one caller at a time.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/tensor.h"

namespace edge_tta {

// Grows on demand. It is mapped rather than allocated, so that freeing it returns it to the system.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { release(); }

  void reserve(Index floats) {
    if (floats * 4 <= bytes_) return;
    release();
    void* data = mmap(nullptr, floats * 4, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<float*>(data);
    bytes_ = floats * 4;
  }
  float* data() const { return data_; }

 private:
  void release() {
    if (bytes_) munmap(data_, bytes_);
    bytes_ = 0;
  }
  float* data_ = nullptr;
  Index bytes_ = 0;
};

// Hands out consecutive pieces of a thread's scratch. With no scratch it only counts, to size it.
struct BumpAllocator {
  float* base = nullptr;
  Index used = 0;

  template <class T = float>
  T* take(Index count) {
    T* piece = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += round_up(ceil_div(count * sizeof(T), 4), 16) + 16;
    return piece;
  }
};

// Subnormal numbers slow x86 arithmetic down many times over, and vanishing gradients are full of them.
struct FlushSubnormals {
#if defined(__x86_64__)
  const unsigned previous = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(previous | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(previous); }
#else
  FlushSubnormals() {}
#endif
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : lanes_(std::clamp(threads, 1, 256)) {}
  ~ThreadPool() {
    // A forked child has none of the workers: joining them, or destroying what they wait on, would block for ever.
    if (getpid() != process_) {
      workers_.release();
      return;
    }
    stop_ = true;
    announce();
    for (auto& worker : workers_->threads) worker.join();
  }

  Index threads() const { return lanes_.size(); }

  // Scratch that all tasks share. It keeps its contents until a later call asks for more.
  float* shared(Index floats) {
    shared_.reserve(floats + kLanes);
    return shared_.data();
  }

  // Runs `task(index, scratch)` for each index, where `scratch` is the running thread's own, of `floats` floats.
  template <class F>
  void run(Index count, Index floats, F task) {
    const FlushSubnormals flush;
    for (Lane& lane : lanes_) lane.scratch.reserve(floats + kLanes);
    if (count <= 1 || threads() == 1) {
      for (Index i = 0; i < count; ++i) task(i, lanes_[0].scratch.data());
      return;
    }
    // Started on first use, so that workers inherit the priority of the thread that they work for.
    for (auto& started = workers_->threads; Index(started.size()) + 1 < threads();) {
      started.emplace_back(&ThreadPool::serve, this, started.size() + 1);
    }
    task_ = &task;
    call_ = [](void* f, Index i, float* scratch) { (*static_cast<F*>(f))(i, scratch); };
    for (Index t = 0; t < threads(); ++t) {
      lanes_[t].next.store(count * t / threads(), std::memory_order_relaxed);
      lanes_[t].end = count * (t + 1) / threads();
    }
    open_ = true;
    announce();
    work(0);
    open_ = false;
    for (int spins = 0; busy_ > 0; ++spins) relax(spins);
  }

 private:
  struct alignas(128) Lane {
    std::atomic<Index> next{0};
    Index end = 0;
    Scratch scratch;
  };

  struct Workers {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
  };

  static void relax(int spins) {
    if (spins > 256) return std::this_thread::yield();
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  void announce() {
    ++epoch_;
    if (sleepers_ == 0) return;
    const std::lock_guard lock(workers_->mutex);
    workers_->wake.notify_all();
  }

  // Each thread starts on its own range, whose data it most likely has in cache, and then helps with the others.
  void work(Index self) {
    for (Index offset = 0; offset < threads(); ++offset) {
      Lane& lane = lanes_[(self + offset) % threads()];
      for (Index i; (i = lane.next++) < lane.end;) call_(task_, i, lanes_[self].scratch.data());
    }
  }

  void serve(Index self) {
    const FlushSubnormals flush;
    for (uint64_t seen = 0; !stop_;) {
      // Spinning spans the gap between two layers; sleeping leaves the cores free between frames.
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
      for (int spins = 0; epoch_ == seen && !stop_; ++spins) {
        relax(spins);
        if (spins % 64 != 63 || std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock lock(workers_->mutex);
        ++sleepers_;
        workers_->wake.wait(lock, [&] { return epoch_ != seen || stop_; });
        --sleepers_;
      }
      seen = epoch_;
      ++busy_;
      if (open_) work(self);
      --busy_;
    }
  }

  std::vector<Lane> lanes_;
  std::unique_ptr<Workers> workers_ = std::make_unique<Workers>();
  const pid_t process_ = getpid();
  Scratch shared_;
  void* task_ = nullptr;
  void (*call_)(void*, Index, float*) = nullptr;
  std::atomic<uint64_t> epoch_{0};
  std::atomic<int> busy_{0}, sleepers_{0};
  std::atomic<bool> open_{false}, stop_{false};
};

using Threads = std::shared_ptr<ThreadPool>;

}  // namespace edge_tta

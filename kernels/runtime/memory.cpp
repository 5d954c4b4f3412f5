#include "runtime/memory.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <new>
#include <vector>

#include "runtime/error.h"

#ifndef _WIN32
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace qk {
namespace {

// The address sanitizer sees the bounds of heap blocks only.
#ifdef QK_EXACT_ALLOCATIONS
constexpr bool kExact = true;
#else
constexpr bool kExact = false;
#endif

constexpr int64_t kSmall = 64 << 10;  // under this the heap reuses memory well by itself
constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kRegion = 64 << 20;
constexpr int64_t kMostIdle = 512 << 20;
constexpr std::align_val_t kAlignment{kCacheLine};

uint8_t* heap_block(int64_t bytes) { return static_cast<uint8_t*>(operator new(size_t(bytes), kAlignment)); }

Buffer heap_buffer(int64_t bytes) {
  return {heap_block(bytes), [](uint8_t* data) { operator delete(data, kAlignment); }};
}

#ifdef _WIN32
constexpr bool kCanMap = false;
int64_t page_size() { return 4096; }
uint8_t* map(int64_t bytes) { return heap_block(bytes); }
void unmap(uint8_t* data, int64_t) { operator delete(data, kAlignment); }
#else
constexpr bool kCanMap = true;
int64_t page_size() { return sysconf(_SC_PAGESIZE); }

void unmap(uint8_t* data, int64_t bytes) {
  if (bytes) munmap(data, size_t(bytes));
}

// Whole pages, starting at a huge one where they would fill it.
uint8_t* map(int64_t bytes) {
  const int64_t slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(nullptr, size_t(bytes + slack), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  uint8_t* data = static_cast<uint8_t*>(mapped);
  if (!slack) return data;
  const int64_t skipped = int64_t(-reinterpret_cast<std::uintptr_t>(data) % kHugePage);
  unmap(data, skipped);
  unmap(data + skipped + bytes, slack - skipped);
#ifdef MADV_HUGEPAGE
  madvise(data + skipped, size_t(bytes), MADV_HUGEPAGE);
#endif
  return data + skipped;
}
#endif

struct Pages {
  uint8_t* data = nullptr;
  int64_t bytes = 0;
};

class Store {
 public:
  // Never destroyed, since threads may still free buffers while the process exits.
  static Store& instance() { return *instance_; }

  Pages borrow(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    // The tightest fit, and among equals the latest, which may still be in the cache.
    auto best = idle_.end();
    for (auto pages = idle_.begin(); pages != idle_.end(); ++pages) {
      const int64_t most = best == idle_.end() ? 2 * bytes : best->bytes;
      if (bytes <= pages->bytes && pages->bytes <= most) best = pages;
    }
    Pages found;
    if (best != idle_.end()) {
      found = *best;
      idle_.erase(best);
      idle_bytes_ -= found.bytes;
    } else {
      // Sizes that keep changing must not make the process grow far past what it ever needed at once.
      peak_bytes_ = std::max(peak_bytes_, used_bytes_ + bytes);
      trim(peak_bytes_ + peak_bytes_ / 4 + 8 * kHugePage - used_bytes_ - bytes);
      found = {map(bytes), bytes};
    }
    used_bytes_ += found.bytes;
    return found;
  }

  void give_back(Pages pages) {
    const std::lock_guard lock(mutex_);
    idle_.push_back(pages);
    used_bytes_ -= pages.bytes;
    idle_bytes_ += pages.bytes;
    trim(kMostIdle);
  }

  void free_idle() {
    const std::lock_guard lock(mutex_);
    trim(0);
  }

  // Most layers are smaller than a huge page, so they are cut from a shared region, and unmapped one by one.
  uint8_t* carve(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (bytes > region_.bytes) {
      const int64_t size = round_up(bytes, kRegion);
      const Pages fresh{map(size), size};
      unmap(region_.data, region_.bytes);
      region_ = fresh;
    }
    uint8_t* data = region_.data;
    region_ = {data + bytes, region_.bytes - bytes};
    return data;
  }

 private:
  Store() {
#ifndef _WIN32
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
#endif
  }

  void trim(int64_t most_idle) {
    while (!idle_.empty() && idle_bytes_ > most_idle) {
      unmap(idle_.front().data, idle_.front().bytes);
      idle_bytes_ -= idle_.front().bytes;
      idle_.erase(idle_.begin());
    }
  }

  static Store* const instance_;
  std::mutex mutex_;
  std::vector<Pages> idle_;  // oldest first
  Pages region_;
  int64_t idle_bytes_ = 0, used_bytes_ = 0, peak_bytes_ = 0;
};

Store* const Store::instance_ = new Store;

}  // namespace

Buffer transient_buffer(int64_t bytes) {
  if (kExact || bytes < kSmall) return heap_buffer(bytes);
  const Pages pages = Store::instance().borrow(round_up(bytes, bytes > kHugePage / 2 ? kHugePage : kSmall));
  return {pages.data, [pages](uint8_t*) { Store::instance().give_back(pages); }};
}

void free_idle_buffers() { Store::instance().free_idle(); }

Buffer lasting_buffer(int64_t bytes) {
  if (kExact || !kCanMap || bytes < kSmall) {
    Buffer buffer = heap_buffer(bytes);
    std::memset(buffer.get(), 0, size_t(bytes));
    return buffer;
  }
  bytes = round_up(bytes, page_size());
  return {Store::instance().carve(bytes), [bytes](uint8_t* data) { unmap(data, bytes); }};
}

uint8_t* Scratch::reserve(int64_t bytes) {
  if (kExact || !buffer_ || bytes > bytes_) {
    buffer_ = heap_buffer(bytes);
    bytes_ = bytes;
  }
  return buffer_.get();
}

int64_t checked_product(std::initializer_list<int64_t> sizes) {
  constexpr int64_t kMost = int64_t(1) << 48;
  int64_t product = 1;
  for (const int64_t size : sizes) {
    require(size >= 0 && size <= kMost / std::max<int64_t>(product, 1), "A size is negative or too large.");
    product *= size;
  }
  return product;
}

}  // namespace qk

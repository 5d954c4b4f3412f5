#include "runtime/engine.h"

#include <utility>

#include "isa/dispatch.h"

namespace qk {
namespace {

thread_local Recording* recording = nullptr;

}  // namespace

Engine::Engine(const std::string& kernel_set_name, int threads)
    : kernels_(kernel_set(kernel_set_name)), pool_(std::make_shared<Pool>(threads)) {}

void Engine::submit(Step step) const {
  step(*pool_);
  if (recording) recording->steps_.emplace_back(pool_, std::move(step));
}

bool Engine::is_recording() const { return recording; }

Recording::Recording(const std::function<void()>& body) {
  struct Restore {
    Recording* outer;
    ~Restore() { recording = outer; }
  } restore{std::exchange(recording, this)};
  body();
  if (restore.outer) restore.outer->steps_.insert(restore.outer->steps_.end(), steps_.begin(), steps_.end());
}

void Recording::replay() const {
  for (const auto& [pool, step] : steps_) step(*pool);
  if (recording) recording->steps_.insert(recording->steps_.end(), steps_.begin(), steps_.end());
}

}  // namespace qk

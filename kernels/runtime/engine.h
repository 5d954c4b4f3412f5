// A kernel set with its threads, and the recording of operations.
//
// An operation checks types and shapes, allocates its result, and submits a step that holds its tensors and layers by
// value. A replay runs the step again on new values, so the step itself checks any index that it reads.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "isa/table.h"
#include "runtime/pool.h"
#include "runtime/tensor.h"

namespace qk {

class Engine {
 public:
  using Step = std::function<void(Pool&)>;

  Engine(const std::string& kernel_set_name, int threads);

  const KernelSet& kernels() const { return kernels_; }
  Pool& pool() const { return *pool_; }

  // Runs the step, and keeps it if this thread is recording.
  void submit(Step step) const;
  bool is_recording() const;

 private:
  const KernelSet& kernels_;
  std::shared_ptr<Pool> pool_;
};

class Recording {
 public:
  // Keeps the steps that this thread submits during `body`.
  explicit Recording(const std::function<void()>& body);

  void replay() const;

 private:
  friend class Engine;
  std::vector<std::pair<std::shared_ptr<Pool>, Engine::Step>> steps_;
};

}  // namespace qk

#include "drivers/logits.h"

namespace qk {
namespace {

constexpr int64_t kTaskValues = 16 << 10;

int64_t checked_classes(const Tensor& logits) {
  const int64_t classes = logits.expect_rank(Dtype::f32, 2).shape[1];
  require(0 < classes && classes <= INT32_MAX, "Logits cannot have ", classes, " classes.");
  return classes;
}

}  // namespace

Tensor argmax(const Engine& engine, const Tensor& x) {
  const int64_t classes = checked_classes(x);
  const Tensor best = Tensor::empty({x.shape[0]}, Dtype::i32);
  engine.submit([=, kernel = engine.kernels().floats->argmax](Pool& pool) {
    pool.run_ranges(x.shape[0], kTaskValues / classes, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        best.ints()[row] = int32_t(kernel(x.floats() + row * classes, classes));
    });
  });
  return best;
}

std::vector<Tensor> compare_logits(const Engine& engine, const Tensor& expected, const Tensor& actual,
                                   const Tensor& targets) {
  const int64_t classes = checked_classes(expected), rows = expected.shape[0];
  actual.expect(Dtype::f32, expected.shape);
  targets.expect(Dtype::i32, {rows});
  const auto column = [&](Dtype dtype) { return Tensor::empty({rows}, dtype); };
  const Tensor kl = column(Dtype::f64), expected_loss = column(Dtype::f64), actual_loss = column(Dtype::f64);
  const Tensor expected_top = column(Dtype::i32), actual_top = column(Dtype::i32);
  engine.submit([=, kernels = engine.kernels().floats](Pool& pool) {
    pool.run_ranges(rows, kTaskValues / classes, [&](int64_t begin, int64_t end) {
      thread_local Scratch room;
      float* scratch = room.get<float>(2 * (classes + kernels->lanes));
      for (int64_t row = begin; row < end; ++row) {
        const int64_t target = checked_index(targets.ints()[row], classes, "Target");
        const float *p = expected.floats() + row * classes, *q = actual.floats() + row * classes;
        const int64_t p_top = kernels->argmax(p, classes), q_top = kernels->argmax(q, classes);
        const Divergence found = kernels->divergence(p, q, classes, p[p_top], q[q_top], scratch);
        kl.as<double>()[row] = found.kl;
        expected_loss.as<double>()[row] = found.expected_log_total + (double(p[p_top]) - p[target]);
        actual_loss.as<double>()[row] = found.actual_log_total + (double(q[q_top]) - q[target]);
        expected_top.ints()[row] = int32_t(p_top);
        actual_top.ints()[row] = int32_t(q_top);
      }
    });
  });
  return {kl, expected_loss, actual_loss, expected_top, actual_top};
}

}  // namespace qk

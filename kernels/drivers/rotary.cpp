#include "drivers/rotary.h"

#include <numbers>

namespace qk {

// The library's sine and cosine would take a tenth of a prompt's time; this loop vectorizes. It takes the Taylor series
// of half the angle, which is within 1e-9 up to a quarter turn.
void rotary_turns(int64_t position, const float* frequencies, int64_t count, double gain, float* turns) {
  constexpr double kRounder = 0x1.8p52;
  for (int64_t index = 0; index < count; ++index) {
    const double circles = double(float(position) * frequencies[index]) * (std::numbers::inv_pi / 2);
    const double half = (circles - ((circles + kRounder) - kRounder)) * std::numbers::pi, square = half * half;
    double sine = 1, cosine = 1;
    QK_UNROLL
    for (int order = 14; order > 0; order -= 2) {
      sine = 1 - sine * square * (1.0 / (order * (order + 1)));
      cosine = 1 - cosine * square * (1.0 / (order * (order - 1)));
    }
    sine *= half;
    turns[index] = float((1 - 2 * sine * sine) * gain);
    turns[count + index] = float(2 * sine * cosine * gain);
  }
}

void apply_turns(const float* turns, int64_t count, float* head) {
  for (int64_t index = 0; index < count; ++index) {
    const float first = head[index], second = head[count + index], cosine = turns[index], sine = turns[count + index];
    head[index] = first * cosine - second * sine;
    head[count + index] = second * cosine + first * sine;
  }
}

}  // namespace qk

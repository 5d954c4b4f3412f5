// A Matrix's matmul where the weights stay in the cache, so that the activations bound its speed.
#include <algorithm>

#include "drivers/matrix.h"

namespace qk {
namespace {

// With the rows that pass, these fit the smallest second-level cache of current cores.
constexpr int64_t kMostCachedBytes = 320 << 10;

}  // namespace

bool Matrix::stays_cached() const {
  return (integers_ || storage_ == Storage::f32) && slab_blocks_ == quant_.blocks && !gated_ &&
         panels() * panel_bytes() <= kMostCachedBytes;
}

// A tile prefetches from one stretch, so each gets its share of the panels.
void Matrix::multiply_cached(const uint8_t* group, int rows, const Destination& destination,
                             std::span<const Stretch> upcoming) const {
  alignas(kCacheLine) float sums[kGroupRows * 2 * kMostLanes];
  const int64_t count = panels(), chunks = quant_.blocks * quant_.span / kChunk;
  int64_t unfetched = 0;
  for (const Stretch& stretch : upcoming) unfetched += stretch.bytes;
  const TileKernel multiply = kernel();
  Tile tile = tile_at(group, 0, 0, sums);
  for (int64_t panel = 0; panel < count; upcoming = upcoming.subspan(!upcoming.empty())) {
    const Stretch stretch = upcoming.empty() ? Stretch{} : upcoming.front();
    const int64_t left = count - panel;
    const int64_t share = unfetched ? std::max<int64_t>(left * stretch.bytes / unfetched, stretch.bytes > 0) : left;
    const int64_t lines = share ? ceil_div(stretch.bytes, share * chunks * kCacheLine) : 0;
    unfetched -= stretch.bytes;
    for (int64_t done = 0; done < share; ++done, ++panel) {
      tile.ahead = reinterpret_cast<std::uintptr_t>(stretch.start) + done * lines * chunks * kCacheLine;
      tile.ahead_lines = int(lines);
      complete(multiply, tile, epilogue(sums, 0, rows, panel, destination), destination);
      tile.weights += panel_bytes();
      if (tile.column_sums) tile.column_sums += panel_width();
    }
  }
}

}  // namespace qk

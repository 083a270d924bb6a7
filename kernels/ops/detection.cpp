// Decoding a detector's output: which candidates pass, each one's best score, and non-maximum suppression.
#include <algorithm>
#include <limits>

#include "core/tensor.h"
#include "kernels.h"

namespace edge_tta {

// Writes the largest of each row of `scores` to `best`. Where `gate` is given and is not over `bar`, the row is not
// read, and its best is minus infinity.
void row_maxima(Tensor scores, Tensor gate, float bar, Tensor best) {
  scores.check("scores", kFloat, kRead | kStrided, {-1, -1});
  const Index rows = scores.shape[0], columns = scores.shape[1];
  require(columns == 1 || scores.strides[1] == 1, "the rows of scores are not contiguous");
  gate.check("gate", kFloat, kRead | kStrided | kOptional, {rows});
  best.check("best", kFloat, kWrite, {rows});
  const float lowest = -std::numeric_limits<float>::infinity();
  for (Index r = 0; r < rows; ++r) {
    best.floats()[r] = lowest;
    if (gate && !(gate.floats()[r * gate.strides[0]] > bar)) continue;
    const float* row = scores.floats() + r * scores.strides[0];
    Vec top = splat(lowest);
    for_vectors(columns, LAMBDA(Index c, Index n) { top = vmax(top, first_lanes(load(row + c, n), n, top)); });
    best.floats()[r] = max_lanes(top);
  }
}

// The rows of `scores` in which any is not under `bar`. That takes in NaN.
std::vector<Index> rows_reaching(Tensor scores, float bar) {
  scores.check("scores", kFloat, kRead, {-1, -1});
  const float* values = scores.floats();
  std::vector<Index> rows;
  for_vectors(scores.size(), LAMBDA(Index i, Index n) {
    for (uint32_t bits = ~greater_bits(splat(bar), load(values + i, n)) & ((1u << n) - 1); bits; bits &= bits - 1) {
      const Index row = (i + __builtin_ctz(bits)) / scores.shape[1];
      if (rows.empty() || rows.back() != row) rows.push_back(row);
    }
  });
  return rows;
}

// Greedy suppression of boxes (left, top, right, bottom) that come best first. A box goes if its intersection over
// union with a kept one of the same class is over `iou`. Returns the places of the first `most` that stay.
std::vector<Index> nms(Tensor boxes, Tensor classes, float iou, Index most) {
  boxes.check("boxes", kFloat, kRead, {-1, 4});
  classes.check("classes", kFloat, kRead, {boxes.shape[0]});
  most = std::clamp<Index>(most, 0, boxes.shape[0]);
  // The kept boxes lie side by side, a line for each coordinate. Unused places have no area, so they suppress nothing.
  const Index pitch = round_up(most, kLanes);
  std::vector<float> lines(5 * pitch);
  std::vector<Index> kept;
  for (Index i = 0; i < boxes.shape[0] && Index(kept.size()) < most; ++i) {
    const float *box = boxes.floats() + 4 * i, kind = classes.floats()[i];
    const float area = (box[2] - box[0]) * (box[3] - box[1]);
    bool suppressed = false;
    for (Index k = 0; k < Index(kept.size()) && !suppressed; k += kLanes) {
      const auto line = [&](Index which) { return load(&lines[which * pitch + k]); };
      const Vec wide = vmin(line(2), splat(box[2])) - vmax(line(0), splat(box[0]));
      const Vec tall = vmin(line(3), splat(box[3])) - vmax(line(1), splat(box[1]));
      const Vec shared = vmax(wide, Vec{}) * vmax(tall, Vec{});
      const Vec either = (line(2) - line(0)) * (line(3) - line(1)) + area - shared;
      const uint32_t other_class = greater_bits(vabs(line(4) - kind), Vec{});
      suppressed = greater_bits(shared, iou * either) & ~other_class;
    }
    if (suppressed) continue;
    for (Index which = 0; which < 5; ++which) lines[which * pitch + kept.size()] = which < 4 ? box[which] : kind;
    kept.push_back(i);
  }
  return kept;
}

}  // namespace edge_tta

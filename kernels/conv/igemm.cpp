// Convolution as an indirect matrix product (igemm): forwards and transposed, in float32 or int8, channels last.
//
// Weights are [groups, panels, taps, words, 16] floats, or [groups, panels, taps, words, 64] int8. In int8 each task
// quantises the band of input that it reads to that band's own range, so no range is calibrated and none goes stale.
#include "conv/convolution.h"
#include "conv/gemm.h"
#include "conv/quantiser.h"

namespace edge_tta {

constexpr Index kBandPixels = 400;  // enough rows of the product to pay for streaming the weights past them

class Igemm : public Convolution {
 public:
  Igemm(const Shape& in, const Shape& out, const Window& window, bool transposed, Index groups, bool quantised,
        bool x_bf16)
      : in_(in),
        out_(out),
        quantised_(quantised),
        x_bf16_(x_bf16),
        groups_(groups),
        inputs_(in[3] / groups),
        outputs_(out[3] / groups),
        words_(quantised ? ceil_div(inputs_, 4) : inputs_),
        taps_(window.taps()) {
    for (const Pass& pass : window.passes(transposed, out[1], out[2])) add_pass(pass, window);
  }

  Index scratch_floats() const override { return scratch_floats_; }

  void run(ThreadPool& pool, const Operands& operands) const override {
    const Index panels = groups_ * ceil_div(outputs_, kPanel), tasks = tasks_.size();
    // Splitting by columns repeats the staging, so it is done only as far as it takes to even out the threads.
    Index splits = 1;
    while (splits < std::min(ceil_div(panels, 2), pool.threads()) && tasks * splits % pool.threads() &&
           tasks * splits < 5 * pool.threads()) {
      ++splits;
    }
    pool.run(tasks * splits, scratch_floats_, [&](Index i, float* scratch) {
      const Index part = i % splits;
      compute(tasks_[i / splits], panels * part / splits, panels * (part + 1) / splits, operands, scratch);
    });
  }

 private:
  struct Layout {
    Pass pass;
    bool empty, direct;     // no tap at all; the input is read in place
    bool by_pixel;          // each pixel has a range of its own, which keeps one loud token from drowning the rest
    Index step_y, step_x;   // between the input pixels that are staged: a single tap skips those it never reads
    Index width, ones = 0;  // of a staged row in pixels; words that a row of ones must span
    std::vector<Block> blocks;
  };
  struct Task {
    Index layout, frame, frames, row, rows;
  };
  struct Buffers {
    float *staged, *ones, *sums, *column_sums;
    const float** rows;
    Index* places;
    Range* ranges;
  };

  Index pixel_words() const { return groups_ * words_; }

  static Index staged_rows(const Layout& l, Index rows) {
    return (rows - 1) * l.pass.y.in_step / l.step_y + l.pass.y.span();
  }

  void add_pass(const Pass& pass, const Window& window) {
    Layout l{pass, pass.y.taps.empty() || pass.x.taps.empty()};
    l.step_y = pass.y.span() == 1 ? pass.y.in_step : 1, l.step_x = pass.x.span() == 1 ? pass.x.in_step : 1;
    const auto inside = [](const Axis& a, Index size) {
      return a.taps.front().offset >= 0 && (a.count - 1) * a.in_step + a.taps.back().offset < size;
    };
    const bool unpadded = !l.empty && inside(pass.y, in_[1]) && inside(pass.x, in_[2]);
    l.direct = l.empty || (!quantised_ && !x_bf16_ && unpadded);
    l.by_pixel = unpadded && pass.y.span() == 1 && pass.x.span() == 1 && in_[3] >= 192;
    l.width = l.direct ? in_[2] : (pass.x.count - 1) * pass.x.in_step / l.step_x + pass.x.span();
    std::vector<Run> runs;
    for (const auto& dy : pass.y.taps) {
      for (const auto& dx : pass.x.taps) {
        const Index pixel = (dy.offset - pass.y.taps[0].offset) * l.width + dx.offset - pass.x.taps[0].offset;
        runs.push_back({pixel * pixel_words(), (dy.index * window.kernel[1] + dx.index) * words_, words_});
        l.ones = runs.back().left + words_;
      }
    }
    l.blocks = blocks_of(runs);
    layouts_.push_back(l);

    // Bands depend on the frame's size alone, so results do not change with the batch or the number of threads.
    // A pointwise layer's are even in number, so that two threads each keep to the rows that they have just written.
    const Index pixels = pass.y.count * pass.x.count, unit = taps_ == 1 && pixels > kBandPixels / 4 ? 2 : 1;
    const Index bands = std::min(pass.y.count, round_up(ceil_div(pixels, kBandPixels), unit));
    const Index frames = in_[0];
    const Index together = std::clamp<Index>(kBandPixels / 2 / pixels, 1, frames);
    for (Index frame = 0; frame < frames; frame += together) {
      for (Index band = 0; band < bands; ++band) {
        const Index row = pass.y.count * band / bands, rows = pass.y.count * (band + 1) / bands - row;
        tasks_.push_back({Index(layouts_.size()) - 1, frame, std::min(together, frames - frame), row, rows});
        BumpAllocator counter;
        allocate(tasks_.back(), counter);
        scratch_floats_ = std::max(scratch_floats_, counter.used);
      }
    }
  }

  Buffers allocate(const Task& task, BumpAllocator& allocator) const {
    const Layout& l = layouts_[task.layout];
    const Index count = task.frames * task.rows * l.pass.x.count + 1;
    return {allocator.take(l.direct ? 0 : task.frames * staged_rows(l, task.rows) * l.width * pixel_words()),
            allocator.take(quantised_ ? l.ones : 0),
            allocator.take(std::max(count, kMr) * kNr),
            allocator.take(kNr),
            allocator.take<const float*>(count),
            allocator.take<Index>(count),
            allocator.take<Range>(count)};
  }

  // Calls `body(staged_pixel, input_pixel, pixels)` for each stretch of a band that lies inside the frame.
  template <class F>
  INLINE void for_stretches(const Layout& l, const Task& task, F body) const {
    const Index left = l.pass.x.taps[0].offset, top = task.row * l.pass.y.in_step + l.pass.y.taps[0].offset;
    const Index first = left < 0 ? ceil_div(-left, l.step_x) : 0;
    const Index end = std::min(l.width, ceil_div(in_[2] - left, l.step_x));
    for (Index r = 0, rows = staged_rows(l, task.rows); r < rows; ++r) {
      const Index y = top + r * l.step_y, pixels = l.step_x == 1 ? end - first : 1;
      if (y < 0 || y >= in_[1]) continue;
      for (Index c = first; c < end; c += pixels) body(r * l.width + c, y * in_[2] + left + c * l.step_x, pixels);
    }
  }

  void clear_border(const Layout& l, const Task& task, float* staged, int byte) const {
    Index done = 0;
    const auto clear_to = [&](Index pixel) {
      if (pixel > done) std::memset(staged + done * pixel_words(), byte, (pixel - done) * pixel_words() * 4);
    };
    for_stretches(l, task, LAMBDA(Index to, Index, Index pixels) { clear_to(to), done = to + pixels; });
    clear_to(staged_rows(l, task.rows) * l.width);
  }

  void stage_floats(const Layout& l, const Task& task, Reals frame, float* staged) const {
    const Index channels = in_[3];
    clear_border(l, task, staged, 0);
    for_stretches(l, task, LAMBDA(Index to, Index from, Index pixels) {
      for_vectors(pixels * channels,
              LAMBDA(Index i, Index n) { store(staged + to * channels + i, frame.get(from * channels + i, n), n); });
    });
  }

  // Transposed, the weights' scales lie along the sum, so they are applied to the input here.
  template <bool kScaled>
  void stage_levels(const Layout& l, const Task& task, Reals frame, const float* scale, float* staged,
                    Range* ranges) const {
    const Quantiser<kScaled> quantiser{frame, reinterpret_cast<uint8_t*>(staged), scale, groups_, inputs_};
    if (l.by_pixel) {
      return for_stretches(l, task, LAMBDA(Index to, Index from, Index pixels) {
        for (Index p = 0; p < pixels; ++p)
          ranges[to + p] = quantiser.run(LAMBDA(auto body) { body(to + p, from + p, 1); });
      });
    }
    const Range range = quantiser.run(LAMBDA(auto body) { for_stretches(l, task, body); });
    clear_border(l, task, staged, int(range.zero));
    std::fill_n(ranges, task.rows * l.pass.x.count, range);
  }

  // Stages the task's input and lists, for each row of the product, where it is read and written. Returns the rows.
  Index prepare(const Task& task, const Operands& o, const Buffers& b) const {
    const Layout& l = layouts_[task.layout];
    const Pass& pass = l.pass;
    Index count = 0;
    if (quantised_) {  // a first row of ones yields the weights' column sums, which undo the zero point
      std::memset(b.ones, 1, 4 * l.ones);
      b.rows[count++] = b.ones;
    }
    for (Index f = 0; f < task.frames; ++f) {
      const Reals frame = o.x + (task.frame + f) * in_[1] * in_[2] * in_[3];
      const float* origin = b.staged;
      Index down = 0, across = 0;
      if (!l.direct) {
        float* staged = b.staged + f * staged_rows(l, task.rows) * l.width * pixel_words();
        if (!quantised_) {
          stage_floats(l, task, frame, staged);
        } else if (o.scale) {
          stage_levels<true>(l, task, frame, o.scale, staged, b.ranges + count);
        } else {
          stage_levels<false>(l, task, frame, o.scale, staged, b.ranges + count);
        }
        origin = staged, down = pass.y.in_step / l.step_y, across = pass.x.in_step / l.step_x;
      } else if (l.empty) {
        std::fill_n(b.ranges + count, task.rows * pass.x.count, Range{});
      } else {
        const Index pixel = (task.row * pass.y.in_step + pass.y.taps[0].offset) * l.width + pass.x.taps[0].offset;
        origin = static_cast<float*>(frame.data) + pixel * pixel_words(), down = pass.y.in_step,
        across = pass.x.in_step;
      }
      for (Index i = 0; i < task.rows; ++i) {
        const Index y = (task.frame + f) * out_[1] + pass.y.first + (task.row + i) * pass.y.out_step;
        for (Index j = 0; j < pass.x.count; ++j, ++count) {
          b.rows[count] = origin + (i * down * l.width + j * across) * pixel_words();
          b.places[count] = (y * out_[2] + pass.x.first + j * pass.x.out_step) * out_[3];
        }
      }
    }
    return count;
  }

  // Takes the tiles of one strip of columns.
  struct TileSink {
    FoldedEpilogue epilogue;
    Buffers buffers;
    Index channel, columns, ahead;

    template <class Sum, int kRows, int kVectors>
    INLINE void take(const Sum (&sums)[kRows][kVectors], Index row) const {
      constexpr bool kQuantised = std::is_same_v<Sum, Ints>;
      const Index* places = buffers.places + row;
      const Range* ranges = buffers.ranges + row;
      const bool has_ones = kQuantised && row == 0;
      epilogue.write(ahead, LAMBDA(auto channels) {
        UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const auto put = channels(channel + v * kLanes, v + 1 < kVectors ? kLanes : columns - v * kLanes);
          if (has_ones) store(buffers.column_sums + v * kLanes, convert<Vec>(sums[0][v]));
          const Vec column_sums = load(buffers.column_sums + v * kLanes);
          UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Vec sum = convert<Vec>(sums[r][v]);
            if (r > 0 || !has_ones)
              put(places[r], kQuantised ? (sum - ranges[r].zero * column_sums) * ranges[r].step : sum);
          }
        }
      });
    }
  };

  void compute(const Task& task, Index first_panel, Index end_panel, const Operands& o, float* scratch) const {
    BumpAllocator allocator{scratch};
    const Buffers b = allocate(task, allocator);
    const Index count = prepare(task, o, b), per_group = ceil_div(outputs_, kPanel);
    const Index panel_stride = taps_ * words_ * kPanel, ahead = 2 * kMr * out_[3];
    for (Index panel = first_panel, rows_group = 0, width; panel < end_panel; panel += width) {
      const Index group = panel / per_group, column = panel % per_group * kPanel;
      const Index left = std::min(end_panel, (group + 1) * per_group) - panel;
      width = ceil_div(left, ceil_div(left, kNr / kPanel));  // even strips, since a narrow one runs slowly
      if (group != rows_group && !layouts_[task.layout].empty) {
        for (Index r = quantised_; r < count; ++r) b.rows[r] += (group - rows_group) * words_;
        rows_group = group;
      }
      const Index channel = group * outputs_ + column, columns = std::min(width * kPanel, outputs_ - column);
      const Panels panels{o.weights + panel * panel_stride, panel_stride};
      const TileSink sink{o.epilogue, b, channel, columns, ahead};
      const auto activate_deferred = LAMBDA(Index row, Index height, const float*) {
        if (!o.epilogue.is_deferred()) return;
        for (Index r = std::max<Index>(row, quantised_); r < row + height; ++r)
          o.epilogue.activate_deferred(b.places[r] + channel, columns);
      };
      multiply(quantised_, b.rows, count, layouts_[task.layout].blocks, panels, columns, b.sums, activate_deferred,
               &sink);
    }
  }

  Shape in_, out_;
  bool quantised_, x_bf16_;
  Index groups_, inputs_, outputs_, words_, taps_, scratch_floats_ = 0;  // channels and words are per group
  std::vector<Layout> layouts_;
  std::vector<Task> tasks_;
};

std::shared_ptr<Convolution> plan_igemm(const ConvShape& s) {
  return std::make_shared<Igemm>(s.in, s.out, s.window, s.transposed, s.groups, s.quantised, s.x_bf16);
}

}  // namespace edge_tta

// Convolution as an indirect matrix product (igemm): forwards and transposed, in float32 or int8, channels last.
//
// Weights are [groups, panels, taps, words, 16] floats, or [groups, panels, taps, words, 64] int8. In int8 each task
// quantises the band of input that it reads to that band's own range, so no range is calibrated and none goes stale.
#include "conv/convolution.h"
#include "conv/gemm.h"

namespace edge_tta {

constexpr Index kBandPixels = 400;   // enough rows of the product to pay for streaming the weights past them
constexpr Index kBandWords = 24576;  // the most that a band grows to, for the sake of staging fewer rows twice

class Igemm : public Convolution {
 public:
  explicit Igemm(const ConvShape& s)
      : in_(s.in),
        out_(s.out),
        quantised_(s.quantised),
        x_plain_(s.x_plain),
        groups_(s.groups),
        inputs_(s.in[3] / s.groups),
        outputs_(s.out[3] / s.groups),
        words_(s.quantised ? ceil_div(inputs_, 4) : inputs_),
        taps_(s.window.taps()) {
    for (const Pass& pass : s.window.passes(s.transposed, out_[1], out_[2])) add_pass(pass, s.window);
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
      compute(i / splits, panels * part / splits, panels * (part + 1) / splits, operands, scratch);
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
    float *staged, *ones, *sums, *column_sums, *factor, *term;
    const float** rows;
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
    l.direct = l.empty || (!quantised_ && x_plain_ && unpadded);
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
    // They are even in number, so that two threads each keep to the rows that they have just written.
    const Index pixels = pass.y.count * pass.x.count, unit = pixels > (taps_ == 1 ? 100 : 256) ? 2 : 1;
    // Neighbouring bands both stage the rows between them, which should be no more than a quarter of the work.
    const Index shared = l.direct ? 0 : pass.y.span() - pass.y.in_step;
    const Index tall = std::min({4 * shared, kBandWords / (l.width * pixel_words()), in_[1] / 4}) / pass.y.in_step;
    const Index wanted = std::min(ceil_div(pixels, kBandPixels), ceil_div(pass.y.count, std::max<Index>(tall, 1)));
    const Index bands = std::min(pass.y.count, round_up(wanted, unit));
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
            allocator.take(sum_floats(count, l.blocks.size())),
            allocator.take(kNr),
            allocator.take(kNr),
            allocator.take(kNr),
            allocator.take<const float*>(count),
            allocator.take<Range>(l.by_pixel ? count : task.frames)};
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

  void stage_floats(const Layout& l, const Task& task, Index frame, const Operands& o, float* staged) const {
    const Index channels = in_[3];
    clear_border(l, task, staged, 0);
    for (const Pixels part : o.x) {
      for_stretches(l, task, LAMBDA(Index to, Index from, Index pixels) {
        const bool flat = part.pitch == channels && part.channels == channels;
        for (Index p = 0; p < (flat ? 1 : pixels); ++p) {
          const Reals values = part.at(frame, from + p);
          float* row = staged + (to + p) * channels;
          for_vectors((flat ? pixels : 1) * part.channels, LAMBDA(Index i, Index n) { store(row + i, values.get(i, n), n); });
        }
      });
      staged += part.channels;
    }
  }

  // Fills one range, or one for each pixel.
  void stage_levels(const Layout& l, const Task& task, Index frame, const Operands& o, float* staged,
                    Range* ranges) const {
    // Transposed, the weights' scales lie along the sum, so they are applied to the input.
    const Quantiser quantiser{o.x, frame, o.scale, groups_, inputs_, reinterpret_cast<uint8_t*>(staged)};
    if (l.by_pixel) {
      return for_stretches(
          l, task,
          LAMBDA(Index to, Index from, Index pixels) { quantiser.quantise_each(ranges + to, to, from, pixels); });
    }
    Extent extent;
    for_stretches(l, task, LAMBDA(Index, Index from, Index pixels) { quantiser.measure(extent, from, pixels); });
    const Range range = *ranges = Quantiser::range_of(extent);
    for_stretches(l, task, LAMBDA(Index to, Index from, Index pixels) { quantiser.quantise(range, to, from, pixels); });
    clear_border(l, task, staged, int(range.zero));
  }

  // Stages the task's input, and lists where each row of the product is read.
  void prepare(const Task& task, const Operands& o, const Buffers& b) const {
    const Layout& l = layouts_[task.layout];
    const Pass& pass = l.pass;
    const Index width = pass.x.count, per_frame = task.rows * width;
    const Index down = (l.direct ? pass.y.in_step : pass.y.in_step / l.step_y) * l.width * pixel_words();
    const Index across = l.empty ? 0 : (l.direct ? pass.x.in_step : pass.x.in_step / l.step_x) * pixel_words();
    for (Index f = 0; f < task.frames; ++f) {
      const float* origin = b.staged;
      if (!l.direct) {
        float* staged = b.staged + f * staged_rows(l, task.rows) * l.width * pixel_words();
        quantised_ ? stage_levels(l, task, task.frame + f, o, staged, b.ranges + (l.by_pixel ? f * per_frame : f))
                   : stage_floats(l, task, task.frame + f, o, staged);
        origin = staged;
      } else if (l.empty) {
        b.ranges[f] = {};
      } else {
        const Index pixel = (task.row * pass.y.in_step + pass.y.taps[0].offset) * l.width + pass.x.taps[0].offset;
        origin = static_cast<float*>(o.x[0].at(task.frame + f, pixel).data);
      }
      for (Index i = 0; i < task.rows; ++i) {
        const float** rows = b.rows + 1 + f * per_frame + i * width;
        for (Index j = 0; j < width; ++j) rows[j] = origin + i * down + j * across;
      }
    }
  }

  Task needed(Index index, const Operands& o) const {
    const Task& task = tasks_[index];
    const Rows rows = o.repeats.needed({task.row, task.row + task.rows});
    return {task.layout, task.frame, task.frames, rows.first, rows.end - rows.first};
  }

  // What the task after this one reads and writes, since the same thread most likely takes it next.
  Prefetcher data_after(Index index, const Operands& o) const {
    Prefetcher prefetcher;
    if (index + 1 == Index(tasks_.size()) || layouts_[tasks_[index + 1].layout].empty) return prefetcher;
    const Task next = needed(index + 1, o);
    if (next.rows <= 0) return prefetcher;
    const Axis& y = layouts_[next.layout].pass.y;
    const auto add = [&](const Pixels& part, auto end_of) {
      prefetcher.add(part.at(next.frame, end_of(next.row)).data,
                     part.at(next.frame + next.frames - 1, end_of(next.row + next.rows)).data);
    };
    for (const Pixels& part : {o.epilogue.out, o.epilogue.residual}) {
      if (part.values && y.out_step == 1) add(part, [&](Index rows) { return rows * out_[2]; });
    }
    for (const Pixels& part : o.x) {
      add(part, [&](Index rows) {
        return rows ? std::clamp<Index>((rows - 1) * y.in_step + y.taps.back().offset + 1, 0, in_[1]) * in_[2] : 0;
      });
    }
    return prefetcher;
  }

  // Takes the sums of one strip of columns, in the order of their rows.
  struct TileSink {
    const Igemm& conv;
    const Task& task;
    const Buffers& b;
    const FoldedEpilogue& epilogue;
    Index channel, columns;
    Index frame = 0, row = 0, column = 0;  // of the next output, within the task
    Index taken = 0;

    void take(const float* sums, Index count) {
      const Layout& l = conv.layouts_[task.layout];
      const Axis &y = l.pass.y, &x = l.pass.x;
      const bool shares_range = conv.quantised_ && !l.by_pixel;
      for (Index rows; count > 0; count -= rows, sums += rows * kNr) {
        if (shares_range && row == 0 && column == 0) fold(b.ranges[frame]);
        // Unless the outputs are strided, one row of them runs on into the next.
        rows = std::min(count, (y.out_step * x.out_step == 1 ? task.rows - row : 1) * x.count - column);
        const Index pixel = (y.first + (task.row + row) * y.out_step) * conv.out_[2] + x.first + column * x.out_step;
        const Range* ranges =
            conv.quantised_ && l.by_pixel ? b.ranges + (frame * task.rows + row) * x.count + column : nullptr;
        epilogue.write({sums, kNr, rows, channel, columns, task.frame + frame, pixel, x.out_step,
                        kGroupRows * x.out_step, shares_range ? b.factor : epilogue.factor + channel,
                        shares_range ? b.term : epilogue.term + channel, ranges, b.column_sums});
        for (column += rows; column >= x.count; column -= x.count) ++row;
        if (row == task.rows) ++frame, row = 0;
      }
    }

    // The sums are of the next rows that are not empty. It takes the empty ones before and after them too.
    void take_between_zeros(const float* sums, Index count, Index all) {
      alignas(64) static constexpr float kZeros[kGroupRows * kNr] = {};
      for (Index rows; taken < all && (count > 0 || b.ranges[taken].is_empty()); taken += rows) {
        const bool empty = b.ranges[taken].is_empty();
        const Index most = std::min(all - taken, empty ? kGroupRows : count);
        for (rows = 1; rows < most && b.ranges[taken + rows].is_empty() == empty;) ++rows;
        take(empty ? kZeros : sums, rows);
        if (!empty) sums += rows * kNr, count -= rows;
      }
    }

    void fold(Range range) const {
      for (Index c = 0; c < columns; c += kLanes) {
        const Vec factor = load(epilogue.factor + channel + c) * range.step;
        store(b.factor + c, factor);
        store(b.term + c, load(epilogue.term + channel + c) - range.zero * load(b.column_sums + c) * factor);
      }
    }
  };

  void compute(Index index, Index first_panel, Index end_panel, const Operands& o, float* scratch) const {
    const Task task = needed(index, o);
    if (task.rows <= 0) return;
    const Layout& l = layouts_[task.layout];
    BumpAllocator allocator{scratch};
    const Buffers b = allocate(task, allocator);
    prepare(task, o, b);
    const Index all = task.frames * task.rows * l.pass.x.count;
    // A detector's gradient is zero in nearly every cell. Such rows are left out of the product.
    Index count = all;
    if (quantised_ && l.by_pixel && !l.empty) {
      count = 0;
      for (Index r = 0; r < all; ++r) {
        if (!b.ranges[r].is_empty()) b.rows[++count] = b.rows[r + 1];
      }
    }
    // A first row of ones yields the weights' column sums, which undo the zero point.
    const Index ranges = !quantised_ ? 0 : l.by_pixel ? all : task.frames;
    const bool ones = std::any_of(b.ranges, b.ranges + ranges, [](Range range) { return range.zero != 0; });
    if (ones) std::memset(b.ones, 1, 4 * l.ones), b.rows[0] = b.ones;
    std::fill_n(b.column_sums, kNr, 0.f);

    Prefetcher prefetcher = data_after(index, o);
    const Index per_group = ceil_div(outputs_, kPanel), panel_stride = taps_ * words_ * kPanel;
    for (Index panel = first_panel, rows_group = 0, width; panel < end_panel; panel += width) {
      const Index group = panel / per_group, column = panel % per_group * kPanel;
      const Index left = std::min(end_panel, (group + 1) * per_group) - panel;
      width = ceil_div(left, ceil_div(left, kNr / kPanel));  // even strips, since a narrow one runs slowly
      if (group != rows_group && !l.empty) {
        for (Index r = 1; r <= count; ++r) b.rows[r] += (group - rows_group) * words_;
        rows_group = group;
      }
      const Index channel = group * outputs_ + column, columns = std::min(width * kPanel, outputs_ - column);
      TileSink sink{*this, task, b, o.epilogue, channel, columns};
      const auto take = LAMBDA(Index row, Index height, const float* sums) {
        if (ones && row == 0) std::memcpy(b.column_sums, sums, 4 * kNr), sums += kNr, --height;
        count == all ? sink.take(sums, height) : sink.take_between_zeros(sums, height, all);
      };
      multiply(quantised_ ? Word::kBytes : Word::kFloat, b.rows + !ones, count + ones, l.blocks,
               {o.weights + panel * panel_stride, panel_stride}, columns, b.sums, prefetcher, take);
      if (count < all) sink.take_between_zeros(nullptr, 0, all);
    }
  }

  Shape in_, out_;
  bool quantised_, x_plain_;
  Index groups_, inputs_, outputs_, words_, taps_, scratch_floats_ = 0;  // channels and words are per group
  std::vector<Layout> layouts_;
  std::vector<Task> tasks_;
};

std::shared_ptr<Convolution> plan_igemm(const ConvShape& s) { return std::make_shared<Igemm>(s); }

}  // namespace edge_tta

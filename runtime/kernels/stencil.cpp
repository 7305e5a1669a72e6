#include "runtime/kernels/stencil.h"

#include <optional>

#include "runtime/kernels/panels.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/prefetch_list.h"

namespace millrace::kernels {

Stencil::StripedAxis::StripedAxis(const Axis& axis, bool forward)
    : live(axis.live_taps()),
      is_reversed(!forward),
      sources(forward ? axis.input : axis.output()),
      targets(forward ? axis.output() : axis.input) {
  for (Index target = 0; target < targets; ++target) {
    decltype(Stripe::taps) taps;
    Index first = 0;
    for (Index index = 0; index < live.size(); ++index) {
      const Index tap = tap_at(index);
      const Index source =
          forward ? axis.input_at(target, tap) : (target + axis.padding - tap) / axis.stride;
      if (Range{0, sources}.contains(source) && (forward || axis.input_at(source, tap) == target)) {
        first = taps.empty() ? source : first;
        taps.push_back({index, source - first});
      }
    }
    terms += std::ssize(taps);
    auto* stripe = std::ranges::find(stripes, taps, &Stripe::taps);
    if (stripe == stripes.end()) {
      stripe = &stripes.emplace_back(Stripe{.taps = taps});
    }
    stripe->positions.push_back({target, first});
  }
}

Stencil::Stencil(const Geometry& g, Pass pass)
    : g_(g),
      forward_(pass != Pass::input_gradient),
      y_(g.y, forward_),
      x_(g.x, forward_),
      source_channels_(forward_ ? g.channels : g.filters),
      target_channels_(forward_ ? g.filters : g.channels) {}

template <class Visit>
void Stencil::for_each_live_tap(const float* weight, const Block& block, const Visit& visit) const {
  const Index filter = (forward_ ? block.target_channels : block.source_channels).begin;
  const Index channel = (forward_ ? block.source_channels : block.target_channels).begin;
  const float* const corner = weight + (filter * g_.filter_size()) + channel;
  Index number = 0;
  for (Index y = 0; y < y_.live.size(); ++y) {
    for (Index x = 0; x < x_.live.size(); ++x) {
      visit(number++, corner + (((y_.tap_at(y) * g_.x.taps) + x_.tap_at(x)) * g_.channels));
    }
  }
}

std::span<const Run> Stencil::runs_of(const Stripe& rows, const Stripe& columns,
                                      Index depth) const {
  thread_local std::vector<Run> runs;
  runs.clear();
  for (const Tap& y : rows.taps) {
    for (const Tap& x : columns.taps) {
      const Index a = ((y.offset * x_.sources) + x.offset) * source_channels_;
      if (g_.is_depthwise) {
        const Index tap = (y_.tap_at(y.index) * g_.x.taps) + x_.tap_at(x.index);
        runs.push_back({a, tap * depth, 1});
      } else {
        append(runs, {a, ((y.index * x_.live.size()) + x.index) * depth * kPanelWidth, depth}, 1,
               kPanelWidth);
      }
    }
  }
  return runs;
}

template <class Visit>
void Stencil::for_each_crossing(const float* source, float* target, const Block& block,
                                const Visit& visit) const {
  thread_local std::vector<Row> room;
  const Range band = block.lines;
  room.resize(std::max(std::ssize(room), band.size() * x_.targets));
  source += block.source_channels.begin;
  target += block.target_channels.begin;
  const Range images{band.begin / y_.targets, divide_up(band.end, y_.targets)};
  for (const Stripe& rows : y_.stripes) {
    for (const Stripe& columns : x_.stripes) {
      Row* pixel = room.data();
      for (Index image = images.begin; image < images.end; ++image) {
        for (const Stripe::Position& y : rows.positions) {
          const Index source_line = (image * y_.sources) + y.source;
          const Index target_line = (image * y_.targets) + y.target;
          if (!band.contains(target_line)) {
            continue;
          }
          for (const Stripe::Position& x : columns.positions) {
            *pixel++ = {source + (((source_line * x_.sources) + x.source) * source_channels_),
                        target + (((target_line * x_.targets) + x.target) * target_channels_)};
          }
        }
      }
      if (pixel != room.data()) {
        visit(runs_of(rows, columns, block.source_channels.size()),
              std::span<const Row>(room.data(), pixel));
      }
    }
  }
}

void Stencil::apply(const float* source, const float* weight, const Output& target) const {
  const Range lines{0, g_.images * y_.targets};
  const Range channels{0, target_channels_};
  // Each thread reads all of the weights or all of the source, whichever is less.
  const bool shares_channels = lines.size() * x_.targets < channels.size();
  const Index threads = threads_for(g_.cycles());
  const Operands operands{source, weight, target};
  in_parallel(threads, [&](Index thread) {
    if (g_.is_depthwise) {
      apply_depthwise(operands, lines.part(thread, threads));
    } else if (shares_channels) {
      apply_share(operands, lines, channels.part(thread, threads, kPanelWidth));
    } else {
      apply_share(operands, lines.part(thread, threads), channels);
    }
  });
}

void Stencil::apply_share(const Operands& operands, Range lines, Range target_channels) const {
  // Enough pixels to pay for copying the weights, and enough terms to pay for reading sums again.
  constexpr Index kBandPixels = 1024;
  constexpr Index kTerms = 576;
  const Index taps = std::max<Index>(live_taps(), 1);
  const Index depth =
      std::min({std::max(kTerms / taps, kPanelWidth), source_channels_, Index{256}});
  std::optional<Block> pending;
  for_each_block(lines, kBandPixels / x_.targets, 1, [&](Range band) {
    for_each_block(target_channels, kCachedFloats / (taps * depth), kPanelWidth,
                   [&](Range targets) {
                     for_each_block({0, source_channels_}, depth + kPanelWidth - 1, kPanelWidth,
                                    [&](Range sources) {
                                      const Block next{band, sources, targets};
                                      if (pending) {
                                        apply_block(operands, *pending, &next);
                                      }
                                      pending = next;
                                    });
                   });
  });
  if (pending) {
    apply_block(operands, *pending, nullptr);
  }
}

void Stencil::apply_block(const Operands& operands, const Block& block, const Block* next) const {
  // A row for each live tap and source channel, and a column for each target channel.
  thread_local Panels panels;
  const Index depth = block.source_channels.size();
  const Index stride = g_.filter_size();
  panels.reshape(live_taps() * depth, block.target_channels.size());
  for_each_live_tap(operands.weight, block, [&](Index tap, const float* corner) {
    const Range rows{tap * depth, (tap + 1) * depth};
    forward_ ? panels.copy_transposed(rows, corner, stride) : panels.copy(rows, corner, stride);
  });

  Product product = panels.as_factor();
  product.accumulate = block.source_channels.begin > 0;
  const bool is_last = block.source_channels.end == source_channels_;
  if (is_last) {
    product.epilogue = operands.target.epilogue.from_column(block.target_channels.begin);
    product.c_origin = operands.target.data;
  }
  if (next != nullptr && g_.filters * stride > kCachedFloats) {
    thread_local PrefetchList upcoming;
    upcoming.clear();
    const Index filters = (forward_ ? next->target_channels : next->source_channels).size();
    const Index channels = (forward_ ? next->source_channels : next->target_channels).size();
    for_each_live_tap(operands.weight, *next, [&](Index /*tap*/, const float* corner) {
      upcoming.add(corner, channels, filters, stride);
    });
    product.prefetch = upcoming.spread_over_multiplications(
        block.lines.size() * y_.terms / y_.targets * x_.terms * depth * product.columns);
  }
  for_each_crossing(operands.source, operands.target.data, block,
                    [&](std::span<const Run> runs, std::span<const Row> rows) {
                      product.runs = runs;
                      if (!runs.empty() || !product.accumulate || is_last) {
                        microkernels().multiply(product,
                                                {.count = std::ssize(rows), .list = rows.data()});
                      }
                    });
}

void Stencil::apply_depthwise(const Operands& operands, Range lines) const {
  thread_local Scratch<> scratch;
  const Range channels{0, g_.channels};
  float* const by_tap = scratch.reserve(g_.taps() * g_.channels);
  microkernels().transpose(operands.weight, g_.taps(), g_.channels, g_.taps(), by_tap, g_.channels);
  Product product{.b = by_tap,
                  .columns = g_.channels,
                  .epilogue = operands.target.epilogue,
                  .c_origin = operands.target.data};
  for_each_block(lines, kCachedFloats / (x_.targets * g_.channels), 1, [&](Range band) {
    for_each_crossing(operands.source, operands.target.data, {band, channels, channels},
                      [&](std::span<const Run> runs, std::span<const Row> rows) {
                        product.runs = runs;
                        microkernels().multiply_by_column(product, rows);
                      });
  });
}

void Stencil::sum_weight_gradient(const float* output_gradient, const float* input,
                                  const Output& result) const {
  thread_local Scratch<> scratch;
  const Range channels{0, g_.channels};
  const Index size = g_.taps() * g_.channels;
  const std::span by_tap(scratch.reserve(size), size);
  const Index threads = threads_for(g_.cycles());
  sum_in_parallel(threads, by_tap, [&](Index thread, float* sums) {
    if (thread == 0 && result.accumulate) {
      microkernels().transpose(result.data, g_.taps(), g_.channels, g_.taps(), sums, g_.channels);
    } else {
      std::fill_n(sums, size, 0);
    }
    const Range lines = Range{0, g_.images * y_.targets}.part(thread, threads);
    for_each_block(lines, kCachedFloats / (x_.targets * g_.channels), 1, [&](Range band) {
      // Here the targets are only read.
      for_each_crossing(input, const_cast<float*>(output_gradient), {band, channels, channels},
                        [&](std::span<const Run> runs, std::span<const Row> rows) {
                          microkernels().correlate_by_column(runs, rows, g_.channels, sums);
                        });
    });
  });
  microkernels().transpose(by_tap.data(), g_.channels, g_.taps(), g_.channels, result.data,
                           g_.taps());
}

}  // namespace millrace::kernels

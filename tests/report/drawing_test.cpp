#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "experiments/results/report/chart.h"
#include "experiments/results/report/html.h"
#include "experiments/results/report/timeline.h"

namespace millrace::experiments::report {
namespace {

std::string labels_of(const Axis& axis) {
  std::string labels;
  for (const Axis::Tick& tick : axis.ticks) {
    labels += tick.label + "|";
  }
  return labels;
}

TEST(Axis, TicksAreRoundAndInASuitableUnit) {
  EXPECT_EQ(labels_of(axis_around(0.31, 2.29)), "0|0.5|1.0|1.5|2.0|2.5|");
  EXPECT_EQ(labels_of(axis_around(0.7, 1, 0.01, "%")), "70%|80%|90%|100%|");
  EXPECT_EQ(labels_of(count_axis(32'000)), "0|10k|20k|30k|");
  EXPECT_EQ(labels_of(time_axis(0.05)), "0|10 ms|20 ms|30 ms|40 ms|50 ms|");
  EXPECT_EQ(labels_of(time_axis(4 * 3600)), "0|1 h|2 h|3 h|4 h|");
}

TEST(Axis, AnyRangeFitsAndHasDistinctLabels) {
  for (const double low : {0.0, 5e-324, -3.0, 2.3, 1e-9, 1e149}) {
    for (const double high :
         {low, low + std::abs(low) * 1e-12, low + std::abs(low) * 2e-4, low + 7}) {
      const Axis axis = axis_around(low, high);
      SCOPED_TRACE(labels_of(axis));
      EXPECT_GE(axis.place(low), -1e-6);
      EXPECT_LE(axis.place(high), 100 + 1e-6);
      EXPECT_GE(axis.ticks.size(), 3);
      EXPECT_LE(axis.ticks.size(), 8);
      EXPECT_EQ(std::ranges::adjacent_find(axis.ticks, {}, &Axis::Tick::label), axis.ticks.end());
    }
  }
}

TEST(Figures, ReadAsPeopleWriteThem) {
  EXPECT_EQ(whole(1234567), "1,234,567");
  EXPECT_EQ(decimal(0.5), "0.5000");
  EXPECT_EQ(decimal(1234.4), "1,234");
  EXPECT_EQ(duration(0.01234), "12.3 ms");
  EXPECT_EQ(duration(5400), "90.0 min");
  EXPECT_EQ(byte_size(3 << 20), "3.00 MiB");
}

TEST(LineChart, ThinningKeepsTheEndsTheSpikesAndTheGaps) {
  std::vector<Point> points;
  for (int index = 0; index < 10'000; ++index) {
    points.push_back({static_cast<double>(index), 1});
  }
  points[1234].y = 9;
  points[1235].y = -9;
  points[1236].y = kUnknown;
  std::vector<double> kept;
  for (const Point& point : thinned(points, 100)) {
    kept.push_back(point.x);
  }
  EXPECT_LE(kept.size(), 302);
  EXPECT_TRUE(std::ranges::is_sorted(kept));
  for (const double x : {0, 1234, 1235, 1236, 9999}) {
    EXPECT_EQ(std::ranges::count(kept, x), 1) << x;
  }
}

TEST(LineChart, AMissingValueBreaksTheLine) {
  const Dimension dimension{axis_over(0, 4), decimal};
  const Line line{.points = {{0, 0}, {1, 1}, {2, kUnknown}, {3, 4}}};
  EXPECT_THAT(line_chart("", {line}, dimension, dimension).markup,
              testing::HasSubstr("d='M0.00 100.00h0L25.00 75.00M75.00 0.00h0'"));
}

/// A batch a second, with a long pause before batch `pause`.
Track steps_of(int batches, int microbatches, int pause) {
  Track track;
  for (int batch = 0; batch < batches; ++batch) {
    for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
      const double start = batch + microbatch / 16.0 + (batch >= pause ? 100 : 0);
      track.spans.push_back({"forward", start, start + 1 / 32.0, 1.0 * batch, 1.0 * microbatch});
    }
  }
  return track;
}

TEST(Excerpt, AvoidsTheStartAndAPauseInTheMiddle) {
  const Excerpt excerpt = typical_excerpt({steps_of(60, 1, 30)});
  EXPECT_GT(excerpt.start, 10);
  EXPECT_EQ(excerpt.seconds, 8);
}

TEST(Excerpt, HasFewerStepsWhenTheyAreSplit) {
  EXPECT_EQ(typical_excerpt({steps_of(60, 4, 60)}).seconds, 3);
}

TEST(Excerpt, IsAllOfAShortRun) {
  const Excerpt excerpt = typical_excerpt({steps_of(2, 1, 2)});
  EXPECT_EQ(excerpt.start, 0);
  EXPECT_EQ(excerpt.seconds, 1 + 1 / 32.0);
}

}  // namespace
}  // namespace millrace::experiments::report

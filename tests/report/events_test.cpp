#include <gmock/gmock.h>

#include <string>

#include "experiments/results/metrics.h"

// tests/experiments/end_to_end/test_report.py reads whole files with TensorBoard itself.

namespace millrace::experiments {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;
using testing::Not;

TEST(Events, TheHeaderIsFramedAsTensorBoardFramesIt) {
  const std::string header = event_file_header();
  ASSERT_EQ(header.size(), 40);
  // The length, 24, and its checksum.
  EXPECT_EQ(header.substr(0, 12), "\x18\0\0\0\0\0\0\0\xa3\x7f\x4b\x22"s);
  EXPECT_EQ(header.substr(21, 15), "\x1a\rbrain.Event:2");
}

TEST(Events, AStepMayNeedMoreThan32Bits) {
  const std::string record = event_records({.step = (1LL << 35) + 1, .test = {1.5, 0.25}});
  EXPECT_EQ(record.substr(21, 7), "\x10\x81\x80\x80\x80\x80\x01");
  EXPECT_THAT(record, HasSubstr("\n\tloss/test\x15\0\0\xc0\x3f"s));
}

TEST(Events, WhatWasNotMeasuredIsLeftOut) {
  EXPECT_THAT(event_records(Metrics()), Not(HasSubstr("/train")));
  EXPECT_THAT(event_records(Metrics()), Not(HasSubstr("samples_per_second")));
  const std::string full = event_records(Metrics{.seconds = 1, .train = Score{1, 1}});
  EXPECT_THAT(full, HasSubstr("accuracy/train"));
  EXPECT_THAT(full, HasSubstr("samples_per_second"));
}

}  // namespace
}  // namespace millrace::experiments

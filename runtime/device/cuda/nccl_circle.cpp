#include "runtime/device/cuda/nccl_circle.h"

#define USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <algorithm>

#include "runtime/ranks/c10d_circle.h"

namespace millrace {

std::unique_ptr<Circle> make_nccl_circle(const Meeting& meeting) {
  const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  // The heartbeats find a lost rank. This watchdog ends the process, and is only a last resort.
  options->timeout = std::max(options->timeout, 2 * meeting.timeout);
  // Waiting without a timeout holds the stream back, and not the host.
  return std::make_unique<C10dCircle>(
      c10::make_intrusive<c10d::ProcessGroupNCCL>(store_of(meeting), meeting.place, meeting.size(),
                                                  options),
      kNoTimeout);
}

}  // namespace millrace

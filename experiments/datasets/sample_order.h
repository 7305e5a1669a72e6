#pragma once

#include <cstdint>
#include <span>
#include <vector>

// Choosing some of a data set's samples, so that each class gets its part.

namespace millrace::experiments::datasets {

/// The samples' numbers, with the classes taking turns.
std::vector<std::int64_t> in_turns(std::span<const std::int64_t> labels);

/// The first `count` samples; in turns, if that leaves some out and they are grouped by class.
std::vector<std::int64_t> first_samples(std::span<const std::int64_t> labels, std::int64_t count);

/// Marks the last tenth of each class, rounded so that they add up to a tenth of all, and at least
/// one sample.
std::vector<bool> last_tenth_of_each_class(std::span<const std::int64_t> labels);

}  // namespace millrace::experiments::datasets

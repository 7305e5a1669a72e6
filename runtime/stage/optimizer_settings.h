#pragma once

#include <millrace/optimizer.h>

#include <string>
#include <string_view>
#include <vector>

namespace millrace {

/// Throws InvalidArgument for a setting that is out of range.
void validate(const Optimizer& optimizer);
/// For timing: about as much work, at a rate of 0. A user's own rule may count its calls, so Adam
/// takes its place.
Optimizer for_timing(Optimizer optimizer);
/// PyTorch's names for the tensors of each weight's size that it keeps. Adam's for a user's rule.
std::vector<std::string> moments_of(const Optimizer& optimizer);

/// Throws InvalidArgument, also for NaN and infinity.
void require_not_negative(std::string_view name, double value);

}  // namespace millrace

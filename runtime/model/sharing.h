#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "runtime/model/layers.h"
#include "runtime/schedule/schedule.h"

// State that several layers share, and what it means for a cut.

namespace millrace {

/// A run of layers that no cut may divide.
struct NoCutRange {
  int first = 0;
  int last = 0;
  /// Says why, and what to do about it.
  std::string reason;
};

/// Layers that share a buffer must stay together. So must layers that share a trainable weight,
/// unless the schedule accumulates gradients. `trained_by` is null for inference.
///
/// Throws InvalidArgument for parameters that share memory without being one tensor.
std::vector<NoCutRange> find_no_cut_ranges(std::span<const Layer> layers,
                                           const Schedule* trained_by);

/// Throws InvalidArgument if the cut divides a range.
void require_whole(const std::vector<NoCutRange>& ranges, const std::vector<int>& balance);

/// For each pair of chunks, the weights that one borrows from the other. A weight belongs to the
/// first chunk that has it.
using TiedWeights = std::map<Tie, std::vector<at::Tensor>>;

TiedWeights find_tied_weights(std::span<const Layer> layers, const std::vector<int>& balance);

}  // namespace millrace

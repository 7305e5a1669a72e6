#include "runtime/model/sharing.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "runtime/schedule/plans.h"

namespace millrace {
namespace {

/// A later use of a tensor, with its first.
struct Reuse {
  int first_layer = 0;
  int layer = 0;
  const NamedTensor* first = nullptr;
  const NamedTensor* again = nullptr;
};

using Member = std::vector<NamedTensor> Layer::*;
using Identity = const void* (*)(const at::Tensor&);

const void* same_tensor(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

const void* same_memory(const at::Tensor& tensor) {
  return tensor.has_storage() && tensor.numel() > 0 ? tensor.const_data_ptr() : same_tensor(tensor);
}

std::vector<Reuse> find_reuses(std::span<const Layer> layers, Member member, Identity identity) {
  std::unordered_map<const void*, std::pair<int, const NamedTensor*>> firsts;
  std::vector<Reuse> reuses;
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    for (const NamedTensor& named : layers[layer].*member) {
      const auto [first, is_new] = firsts.try_emplace(identity(named.tensor), layer, &named);
      if (!is_new) {
        reuses.push_back({first->second.first, layer, first->second.second, &named});
      }
    }
  }
  return reuses;
}

}  // namespace

std::vector<NoCutRange> find_no_cut_ranges(std::span<const Layer> layers,
                                           const Schedule* trained_by) {
  std::vector<NoCutRange> ranges;
  for (const Reuse& reuse : find_reuses(layers, &Layer::buffers, same_tensor)) {
    ranges.push_back({reuse.first_layer, reuse.layer,
                      fmt::format("'{}' and '{}' are one buffer, which only one stage can hold; "
                                  "give each layer its own, or cut elsewhere",
                                  reuse.first->name, reuse.again->name)});
  }
  for (const Reuse& reuse : find_reuses(layers, &Layer::parameters, same_memory)) {
    if (!reuse.first->tensor.is_same(reuse.again->tensor)) {
      throw InvalidArgument(fmt::format(
          "'{}' and '{}' share memory but are two parameters; to tie them, register the same "
          "tensor in both modules",
          reuse.first->name, reuse.again->name));
    }
    if (trained_by != nullptr && !trained_by->accumulates && reuse.first->tensor.requires_grad()) {
      ranges.push_back({reuse.first_layer, reuse.layer,
                        fmt::format("'{}' and '{}' are tied, and the schedule '{}' cannot train a "
                                    "weight in two stages; 'online' and '1f1b' can",
                                    reuse.first->name, reuse.again->name, trained_by->name)});
    }
  }
  return ranges;
}

void require_whole(const std::vector<NoCutRange>& ranges, const std::vector<int>& balance) {
  const std::vector<int> chunk_of = chunk_of_layers(balance);
  for (const NoCutRange& range : ranges) {
    if (chunk_of[range.first] != chunk_of[range.last]) {
      throw InvalidArgument(range.reason);
    }
  }
}

TiedWeights find_tied_weights(std::span<const Layer> layers, const std::vector<int>& balance) {
  const std::vector<int> chunk_of = chunk_of_layers(balance);
  TiedWeights tied_weights;
  for (const Reuse& reuse : find_reuses(layers, &Layer::parameters, same_tensor)) {
    const Tie tie{chunk_of[reuse.first_layer], chunk_of[reuse.layer]};
    if (tie.owner == tie.borrower) {
      continue;
    }
    std::vector<at::Tensor>& lent = tied_weights[tie];
    const at::Tensor& weight = reuse.first->tensor;
    if (std::ranges::none_of(lent, [&](const at::Tensor& each) { return each.is_same(weight); })) {
      lent.push_back(weight);
    }
  }
  return tied_weights;
}

}  // namespace millrace

#pragma once

#include <millrace/plan.h>

#include <string>
#include <vector>

namespace millrace {

/// `balance` with its -1, if any, replaced by the layers that are left.
/// Throws InvalidArgument unless every chunk has a layer and every layer a chunk.
std::vector<int> complete_balance(std::vector<int> balance, int layers);

/// The chunk that each layer falls into.
std::vector<int> chunk_of_layers(const std::vector<int>& balance);

/// Whether no chunk but the first starts at a layer that is joined to the previous one.
bool keeps_together(const std::vector<int>& balance, const std::vector<bool>& joined);

/// Equal numbers of layers. If they do not divide, the first chunks get one more.
std::vector<int> equal_balance(int layers, int chunks);

/// Throws InvalidArgument if the plan lists its layers or their parameter counts, and they are not
/// these.
void require_same_model(const Plan& plan, const std::vector<std::string>& layers,
                        const std::vector<std::int64_t>& parameters);

}  // namespace millrace

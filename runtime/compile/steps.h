#pragma once

#include <optional>

#include "runtime/compile/frame.h"
#include "runtime/kernels/elementwise.h"
#include "runtime/kernels/matrix_product.h"

namespace millrace::compile {

/// Not for a Return.
Step step_for(const Node& node);

// What lowering needs to know of the kernels' limits.

/// All three have the same sizes.
std::optional<kernels::Elementwise> plan_map(const kernels::Formula& formula, const View& a,
                                             const View& b, const View& result);

/// Whether the last two dimensions make a kernels::Matrix.
bool has_matrices(const View& view);

kernels::ProductSizes product_sizes(const View& a, const View& b);

}  // namespace millrace::compile

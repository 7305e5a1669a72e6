#pragma once

#include "runtime/kernels/product.h"

namespace millrace::kernels {

/// Whether this CPU multiplies faster with AVX-512, and the product has only whole panels.
bool suits_wide_vectors(const Product& product);

// As `multiply`, for such a product.
void multiply_wide(const Product& product, std::span<const Row> rows);
void multiply_wide(const Product& product, EvenlySpacedRows rows);

}  // namespace millrace::kernels

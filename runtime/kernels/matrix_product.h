#pragma once

#include "runtime/kernels/product.h"

namespace millrace::kernels {

/// One of the two steps is 1.
struct Matrix {
  const float* data;
  Index row_step;
  Index column_step;

  [[nodiscard]] const float* at(Index row, Index column) const {
    return data + (row * row_step) + (column * column_step);
  }
};

struct ProductSizes {
  Index rows;
  Index terms;
  Index columns;
};

/// Whether `multiply_matrices` is expected to be faster than libtorch's BLAS.
bool beats_libtorch(const ProductSizes& sizes);

/// The rows of the result begin `row_step` apart.
void multiply_matrices(const ProductSizes& sizes, const Matrix& a, const Matrix& b,
                       const Output& output, Index row_step);

}  // namespace millrace::kernels

#include "runtime/kernels/matrix_product.h"

#include <ATen/Parallel.h>

#include <optional>

#include "runtime/kernels/panels.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/prefetch_list.h"

namespace millrace::kernels {
namespace {

/// The part of a product whose factors are in the cache together.
struct MatrixBlock {
  Range rows;
  Range terms;
  Range columns;
};

void add_to(PrefetchList& list, const Matrix& matrix, Range rows, Range columns) {
  const float* const corner = matrix.at(rows.begin, columns.begin);
  if (matrix.column_step == 1) {
    list.add(corner, columns.size(), rows.size(), matrix.row_step);
  } else {
    list.add(corner, rows.size(), columns.size(), matrix.column_step);
  }
}

/// One thread's share of a product.
class BlockedProduct {
 public:
  BlockedProduct(const Matrix& a, const Matrix& b, const Output& output, Index row_step,
                 const MatrixBlock& share)
      : a_(a), b_(b), output_(output), row_step_(row_step), share_(share) {}

  void run() {
    // Enough rows to pay for copying B, and enough terms to pay for reading C again.
    constexpr Index kRows = 480;
    constexpr Index kTerms = 256;
    std::optional<MatrixBlock> pending;
    for_each_block(share_.rows, kRows, kWholeTiles, [&](Range rows) {
      for_each_block(share_.terms, kTerms, kLineFloats, [&](Range terms) {
        const Index most = kCachedFloats * 3 / 4 / terms.size();
        for_each_block(share_.columns, most, 2 * kPanelWidth, [&](Range columns) {
          const MatrixBlock next{rows, terms, columns};
          if (pending) {
            multiply(*pending, &next);
          }
          pending = next;
        });
      });
    });
    if (pending) {
      multiply(*pending, nullptr);
    }
  }

 private:
  void multiply(const MatrixBlock& block, const MatrixBlock* next) {
    thread_local Panels panels;
    thread_local PrefetchList upcoming;
    const auto [rows, terms, columns] = block;
    if (columns.begin == share_.columns.begin) {
      take_rows_of_a(block);
    }
    panels.reshape(terms.size(), columns.size());
    if (const float* const corner = b_.at(terms.begin, columns.begin); b_.column_step == 1) {
      panels.copy({0, terms.size()}, corner, b_.row_step);
    } else {
      panels.copy_transposed({0, terms.size()}, corner, b_.column_step);
    }

    const Run run{.a = 0, .b = 0, .terms = terms.size()};
    Product product = panels.as_factor();
    product.runs = {&run, 1};
    product.accumulate = output_.accumulate || terms.begin > 0;
    if (terms.end == share_.terms.end) {
      product.epilogue = output_.epilogue.from_column(columns.begin);
      product.c_origin = output_.data;
    }
    upcoming.clear();
    if (next != nullptr) {
      add_to(upcoming, b_, next->terms, next->columns);
      if (next->columns.begin == share_.columns.begin) {
        add_to(upcoming, a_, next->rows, next->terms);
      }
    }
    product.prefetch =
        upcoming.spread_over_multiplications(rows.size() * terms.size() * columns.size());
    float* const c = output_.data + (rows.begin * row_step_) + columns.begin;
    microkernels().multiply(product, {.count = rows.size(),
                                      .first = {rows_of_a_, c},
                                      .a_spacing = a_spacing_,
                                      .c_spacing = row_step_});
  }

  /// Copies them if their terms are not adjacent, or if they would evict each other from the cache.
  void take_rows_of_a(const MatrixBlock& block) {
    thread_local Scratch<> scratch;
    const Index rows = block.rows.size();
    const Index terms = block.terms.size();
    const float* const corner = a_.at(block.rows.begin, block.terms.begin);
    const bool conflicts = a_.row_step > terms && a_.row_step % 256 == 0;
    if (a_.column_step == 1 && !(conflicts && share_.columns.size() >= 256)) {
      rows_of_a_ = corner;
      a_spacing_ = a_.row_step;
      return;
    }
    a_spacing_ = skewed(terms);
    float* const copy = scratch.reserve(rows * a_spacing_);
    rows_of_a_ = copy;
    if (a_.column_step == 1) {
      const Operand from{corner, a_.row_step, false};
      microkernels().map({}, rows, terms, from, from, copy, a_spacing_);
    } else {
      microkernels().transpose(corner, a_.column_step, terms, rows, copy, a_spacing_);
    }
  }

  Matrix a_;
  Matrix b_;
  Output output_;
  Index row_step_;
  MatrixBlock share_;
  const float* rows_of_a_ = nullptr;
  Index a_spacing_ = 0;
};

bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

bool beats_libtorch(const ProductSizes& sizes) {
  // A BLAS pays for each call by copying both factors, which only large ones repay. MKL is slower
  // on AMD's processors at any size.
  const Index least = std::min({sizes.rows, sizes.terms, sizes.columns});
  return at::get_num_threads() > 4 ? least <= 64 : least < 512 || is_amd();
}

void multiply_matrices(const ProductSizes& sizes, const Matrix& a, const Matrix& b,
                       const Output& output, Index row_step) {
  const Index threads = threads_for(sizes.rows * sizes.terms * sizes.columns / 16);
  in_parallel(threads, [&](Index thread) {
    MatrixBlock share{{0, sizes.rows}, {0, sizes.terms}, {0, sizes.columns}};
    // Each thread reads all of one factor, which had better be the smaller.
    if (sizes.rows < sizes.columns) {
      share.columns = share.columns.part(thread, threads, kPanelWidth);
    } else {
      share.rows = share.rows.part(thread, threads);
    }
    BlockedProduct(a, b, output, row_step, share).run();
  });
}

}  // namespace millrace::kernels

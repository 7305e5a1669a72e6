#include "runtime/kernels/elementwise.h"

#include "runtime/kernels/parallel.h"

namespace millrace::kernels {

std::optional<Elementwise> Elementwise::plan(const Formula& formula, c10::IntArrayRef sizes,
                                             c10::IntArrayRef a, c10::IntArrayRef b,
                                             c10::IntArrayRef result) {
  c10::SmallVector<Dimension, 5> all;
  Elementwise planned;
  planned.formula_ = formula;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    planned.count_ *= sizes[i];
    if (sizes[i] != 1) {
      all.push_back({sizes[i], a[i], b[i], result[i]});
    }
  }
  std::ranges::sort(all, {}, &Dimension::result);
  auto& merged = planned.dimensions_;
  for (const Dimension& next : all) {
    if (Dimension* const last = merged.empty() ? nullptr : &merged.back();
        last != nullptr && last->size * last->a == next.a && last->size * last->b == next.b &&
        last->size * last->result == next.result) {
      last->size *= next.size;
    } else {
      merged.push_back(next);
    }
  }
  if (merged.empty()) {
    merged.push_back({.result = 1});
  }
  merged.resize(std::max<std::size_t>(merged.size(), 2));
  if (planned.count_ == 0 || merged[0].result != 1) {
    return std::nullopt;
  }
  if (merged[0].a > 1 || merged[0].b > 1) {
    auto* const adjacent = std::ranges::find(merged, 1, &Dimension::a);
    if (formula.function != Function::copy || adjacent == merged.end()) {
      return std::nullopt;
    }
    std::swap(merged[1], *adjacent);
  }
  return planned;
}

void Elementwise::operator()(const float* a, const float* b, float* result) const {
  const Dimension columns = dimensions_[0];
  const Dimension rows = dimensions_[1];
  const Index matrices = count_ / (rows.size * columns.size);
  const Index threads = threads_for(count_ / 4);
  in_parallel(threads, [&](Index thread) {
    Range own{0, matrices};
    Range own_rows{0, rows.size};
    Range own_columns{0, columns.size};
    Range& shared = matrices >= threads ? own : (rows.size >= threads ? own_rows : own_columns);
    shared = shared.part(thread, threads);
    for (Index matrix = own.begin; matrix < own.end && shared.size() > 0; ++matrix) {
      Dimension offsets;
      const auto advance = [&](const Dimension& along, Index steps) {
        offsets.a += steps * along.a;
        offsets.b += steps * along.b;
        offsets.result += steps * along.result;
      };
      advance(columns, own_columns.begin);
      advance(rows, own_rows.begin);
      Index rest = matrix;
      for (std::size_t i = 2; i < dimensions_.size(); rest /= dimensions_[i++].size) {
        advance(dimensions_[i], rest % dimensions_[i].size);
      }
      apply({own_rows.size(), rows.a, rows.b, rows.result},
            {own_columns.size(), columns.a, columns.b, 1}, a + offsets.a, b + offsets.b,
            result + offsets.result);
    }
  });
}

void Elementwise::apply(Dimension rows, Dimension columns, const float* a, const float* b,
                        float* result) const {
  if (columns.a > 1) {
    microkernels().transpose(a, columns.a, columns.size, rows.size, result, rows.result);
  } else {
    microkernels().map(formula_, rows.size, columns.size, {a, rows.a, columns.a == 0},
                       {b, rows.b, columns.b == 0}, result, rows.result);
  }
}

}  // namespace millrace::kernels

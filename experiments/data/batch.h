#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>

#include "experiments/data/augmentation.h"
#include "experiments/data/normalization.h"
#include "experiments/datasets/dataset.h"

namespace millrace::experiments {

/// How samples become a model's input.
struct Preprocessing {
  /// Without one, pixels are only divided by white.
  std::optional<Normalization> normalization{};
  /// Float or double.
  at::ScalarType dtype = at::kFloat;
};

struct Examples {
  at::Tensor inputs{};
  at::Tensor targets{};
};

/// `crops` is empty, or has one for each sample.
Examples gather(const Images& images, std::span<const std::int64_t> samples,
                const Preprocessing& preprocessing, std::span<const Crop> crops = {});

}  // namespace millrace::experiments

#pragma once

#include <filesystem>
#include <string>

#include "experiments/datasets/dataset.h"

namespace millrace::experiments::datasets {

struct Location {
  /// cifar10, mnist, fashion-mnist or folder.
  std::string name;
  /// What that kind's reader takes.
  std::filesystem::path place;
};

/// Finds the named data set at or below the path, or with no name the only one that is there.
/// Throws InvalidArgument.
Location locate_dataset(const DataRequest& request);

}  // namespace millrace::experiments::datasets

#include "experiments/data/tensors.h"

#include <millrace/error.h>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "experiments/data/formats/splits.h"
#include "runtime/util/safetensors.h"

namespace millrace::experiments {
namespace {

namespace fs = std::filesystem;

using formats::Part;

/// A model is built with an output for each, so a stray number must not count as a class.
constexpr std::int64_t kMostTensorClasses = 1'000'000;

[[noreturn]] void refuse_tensors(const fs::path& path, std::string_view cause) {
  throw InvalidArgument(fmt::format("cannot use {} as data: {}", path.string(), cause));
}

/// Classes as [N] or [N, ...]; real values with at least two dimensions, as a model gives them.
TensorRows as_targets(const TensorRows& targets, const fs::path& path, const std::string& loss) {
  if (targets.example().is_floating_point()) {
    if (loss != "cross-entropy" || targets.example().numel() > 1) {
      return targets.converted(
          [](const auto& rows) { return rows.dim() == 1 ? rows.unsqueeze(1) : rows; });
    }
    if (targets.any([](const auto& rows) { return rows.ne(rows.round()); })) {
      refuse_tensors(path, "--loss cross-entropy needs classes, or a probability for each class");
    }
  }
  const TensorRows classes = targets.converted([](const at::Tensor& rows) {
    return (rows.dim() == 2 ? rows.squeeze(1) : rows).to(at::kLong);
  });
  classes.for_each_block([&](const at::Tensor& rows) {
    const at::Tensor is_wrong =
        rows.lt(0).logical_and_(rows.ne(kNoLabel)).logical_or_(rows.ge(kMostTensorClasses));
    if (is_wrong.any().item<bool>()) {
      refuse_tensors(
          path,
          fmt::format("'targets' has the class {}; classes go from 0 to {}, {} is ignored, and "
                      "values to predict need a floating-point dtype",
                      rows.masked_select(is_wrong)[0].item<std::int64_t>(), kMostTensorClasses - 1,
                      kNoLabel));
    }
  });
  return classes;
}

/// Its targets are undefined if the file has none.
TensorSplit read_samples(const fs::path& path, const std::string& loss) {
  auto tensors = map_safetensors(path).tensors;
  if (!tensors.contains("inputs")) {
    refuse_tensors(path, "it has no tensor 'inputs'; it needs 'inputs' and 'targets'");
  }
  for (const char* name : {"inputs", "targets"}) {
    const at::Tensor& tensor = tensors[name];
    if (tensor.defined() && (tensor.dim() == 0 || tensor.numel() == 0 || tensor.is_complex())) {
      refuse_tensors(path,
                     fmt::format("'{}' must have a row of real numbers for each sample", name));
    }
  }
  const at::Tensor& inputs = tensors.at("inputs");
  const at::Tensor& targets = tensors.at("targets");
  if (!targets.defined()) {
    return {.inputs = TensorRows(inputs)};
  }
  if (inputs.size(0) != targets.size(0)) {
    refuse_tensors(path,
                   fmt::format("it has {} inputs but {} targets", inputs.size(0), targets.size(0)));
  }
  return {.inputs = TensorRows(inputs), .targets = as_targets(TensorRows(targets), path, loss)};
}

bool has_labels(const TensorSplit& split) {
  const TensorRows& targets = split.targets;
  return targets.defined() && (targets.example().is_floating_point() ||
                               targets.any([](const auto& rows) { return rows.ne(kNoLabel); }));
}

TensorSplit with_labels(TensorSplit batch, const fs::path& path) {
  if (!has_labels(batch)) {
    refuse_tensors(path, "it has no tensor 'targets' with labels; it needs 'inputs' and 'targets'");
  }
  return batch;
}

TensorSplit rows_of(const TensorSplit& all, const std::vector<std::int64_t>& numbers) {
  return {all.inputs.select(numbers), all.targets.select(numbers)};
}

bool are_probabilities(const TensorRows& targets) {
  // As far as probabilities are off that were saved in 16 bits, or with few digits.
  constexpr double kTolerance = 0.011;
  const auto are_not = [&](const at::Tensor& rows) {
    const at::Tensor error = rows.sum(1, /*keepdim=*/true, at::kDouble).sub_(1).abs_();
    return rows.ge(0).logical_and_(error.le(kTolerance)).logical_not_();
  };
  const at::Tensor& example = targets.example();
  return example.dim() >= 2 && example.size(1) >= 2 && targets.size() > 0 && !targets.any(are_not);
}

/// For rows that come to one number each.
at::Tensor whole(const TensorRows& column) {
  std::vector<at::Tensor> blocks;
  column.for_each_block([&](const at::Tensor& rows) { blocks.push_back(rows.flatten()); });
  return at::cat(blocks);
}

/// What to keep even when some samples are chosen: their class, or the tenth of the range that a
/// value to predict is in, if the file is sorted by that. Otherwise all are alike.
std::vector<std::int64_t> strata_of(const TensorRows& targets) {
  const std::int64_t rows = targets.size();
  if (rows == 0) {
    return {};
  }
  const at::Tensor& example = targets.example();
  at::Tensor strata = at::zeros({rows}, at::kLong);
  if (!example.is_floating_point()) {
    strata = example.dim() == 1 ? whole(targets) : strata;
  } else if (example.dim() == 2 && are_probabilities(targets)) {
    strata = whole(targets.converted([](const auto& some) { return some.argmax(1); }));
  } else if (example.numel() == 1) {
    const at::Tensor steps = whole(targets).diff();
    if (steps.ge(0).all().item<bool>() || steps.le(0).all().item<bool>()) {
      strata = at::arange(rows, at::kLong).mul_(10).div_(rows, "floor");
    }
  }
  const std::int64_t* first = strata.const_data_ptr<std::int64_t>();
  return {first, first + rows};
}

std::string describe_sample(const TensorSplit& batch) {
  const auto describe = [](const at::Tensor& tensor) {
    return fmt::format("{} [{}]",
                       tensor.is_floating_point() ? "real" : c10::toString(tensor.scalar_type()),
                       fmt::join(tensor.sizes().slice(1), ", "));
  };
  return fmt::format("{} with a target of {}", describe(batch.inputs.example()),
                     describe(batch.targets.example()));
}

void hold_out_a_tenth(TensorData& data, const fs::path& path) {
  if (data.train.inputs.size() < 2) {
    refuse_tensors(path, "one sample cannot be divided into training and test data");
  }
  std::vector<std::int64_t> training;
  const std::vector<bool> marks = formats::last_tenth_of_each_class(strata_of(data.train.targets));
  for (std::int64_t row = 0; row < std::ssize(marks); ++row) {
    (marks[row] ? data.test_rows : training).push_back(row);
  }
  data.test_file = path;
  data.test = rows_of(data.train, data.test_rows);
  data.train = rows_of(data.train, training);
  data.notes.push_back(fmt::format(
      "there is no test file with labels, so a tenth of {} is held out", path.string()));
}

std::vector<fs::path> split_files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(folder.empty() ? "." : folder, ignored)) {
    if (file.extension() == ".safetensors" && !file.filename().string().starts_with('.') &&
        formats::part_named(file.stem()) != Part::none) {
      files.push_back(folder / file.filename());
    }
  }
  std::ranges::sort(files);
  return files;
}

struct TensorPaths {
  std::optional<fs::path> train{};
  /// The better first.
  std::vector<fs::path> tests{};
  std::vector<fs::path> unused{};
};

TensorPaths find_tensor_files(const DataRequest& request) {
  const fs::path& path = request.path;
  std::error_code ignored;
  const bool is_folder = fs::is_directory(path, ignored);
  std::vector<fs::path> files = split_files_in(is_folder ? path : path.parent_path());
  if (!is_folder) {
    // A file that is named after a split stands for all of its data set's.
    const bool is_split =
        formats::part_named(path.stem()) != Part::none && fs::exists(path, ignored);
    std::erase_if(files, [&](const fs::path& file) {
      return !is_split || formats::rest_of_name(file.stem()) != formats::rest_of_name(path.stem());
    });
  }
  TensorPaths paths{.train = formats::path_of_part(files, Part::train)};
  if (!is_folder && request.is_final_test) {
    paths.tests = {path};
    return paths;
  }
  if (!is_folder && !paths.train) {
    return {.train = path};
  }
  for (const Part part : {Part::validation, Part::test}) {
    if (const std::optional<fs::path> file = formats::path_of_part(files, part)) {
      paths.tests.insert(request.is_final_test ? paths.tests.begin() : paths.tests.end(), *file);
    }
  }
  if (!paths.train && (!request.test_only || paths.tests.empty())) {
    refuse_tensors(path, "it has no train.safetensors");
  }
  std::ranges::copy_if(files, std::back_inserter(paths.unused), [&](const fs::path& file) {
    return file != paths.train && std::ranges::count(paths.tests, file) == 0;
  });
  return paths;
}

TensorData read_splits(const DataRequest& request, const std::string& loss) {
  const auto [train, tests, unused] = find_tensor_files(request);
  TensorData data;
  for (const fs::path& file : unused) {
    data.notes.push_back(fmt::format("{} is not used", file.string()));
  }
  // Even a test needs the training file if there is one, since it may have more classes.
  if (train) {
    data.train = with_labels(read_samples(*train, loss), *train);
  }
  for (const fs::path& file : tests) {
    if (data.test.inputs.defined()) {
      data.validates = !request.is_final_test;
      data.notes.push_back(data.validates
                               ? fmt::format("validating on {}; millrace-eval tests on {}",
                                             data.test_file.string(), file.string())
                               : fmt::format("testing on {}; {} is not used",
                                             data.test_file.string(), file.string()));
    } else if (TensorSplit test = read_samples(file, loss);
               has_labels(test) || request.predicts || !train || file == request.path) {
      data.test = request.predicts ? test : with_labels(test, file);
      data.test_file = file;
    } else {
      data.notes.push_back(fmt::format("{} is not used, since it has no labels", file.string()));
    }
  }
  if (!data.test.inputs.defined()) {
    hold_out_a_tenth(data, train.value());
    return data;
  }
  data.test_rows.resize(data.test.inputs.size());
  std::iota(data.test_rows.begin(), data.test_rows.end(), 0);
  if (!has_labels(data.test)) {
    data.test.targets = TensorRows(at::full({data.test.inputs.size()}, kNoLabel, at::kLong));
    data.train = {};
  }
  if (!data.train.inputs.defined()) {
    data.train = rows_of(data.test, {});
  }
  if (describe_sample(data.train) != describe_sample(data.test)) {
    refuse_tensors(request.path,
                   fmt::format("a training sample is {}, but a test sample is {}",
                               describe_sample(data.train), describe_sample(data.test)));
  }
  return data;
}

std::int64_t count_classes(const TensorData& data, const std::string& loss) {
  const TensorRows& train = data.train.targets;
  const TensorRows& test = data.test.targets;
  if (!test.example().is_floating_point()) {
    return std::max(train.max(), test.max()) + 1;
  }
  const bool by_default =
      (train.size() == 0 || are_probabilities(train)) && are_probabilities(test);
  return (loss.empty() ? by_default : loss == "cross-entropy") ? test.example().size(1) : 0;
}

}  // namespace

bool holds_tensors(const fs::path& path) {
  return path.extension() == ".safetensors" || !split_files_in(path).empty();
}

TensorData read_tensors(const DataRequest& request, const std::string& loss) {
  TensorData data = read_splits(request, loss);
  data.classes = count_classes(data, loss);
  const SampleCounts counts = apply_limits(
      request.limits, {.train = data.train.inputs.size(), .test = data.test.inputs.size()});
  data.train =
      rows_of(data.train, formats::first_samples(strata_of(data.train.targets), counts.train));
  std::vector<std::int64_t> chosen =
      formats::first_samples(strata_of(data.test.targets), counts.test);
  data.test = rows_of(data.test, chosen);
  std::ranges::transform(chosen, chosen.begin(), [&](auto row) { return data.test_rows[row]; });
  data.test_rows = std::move(chosen);
  return data;
}

Normalization measure_normalization(const TensorRows& inputs) {
  struct Moments {
    double count = 0;
    double mean = 0;
    double stddev = 0;
  };
  std::vector<Moments> channels(inputs.example().size(1));
  inputs.for_each_block([&](const at::Tensor& block) {
    for (std::int64_t channel = 0; channel < block.size(1); ++channel) {
      at::Tensor values = block.select(1, channel).to(at::kDouble);
      values = values.masked_select(values.isfinite());
      if (values.numel() == 0) {
        continue;
      }
      const Moments more{static_cast<double>(values.numel()), values.mean().item<double>(),
                         values.std(/*unbiased=*/false).item<double>()};
      auto& [count, mean, stddev] = channels[channel];
      const double share = more.count / (count += more.count);
      const double shift = more.mean - mean;
      stddev = std::hypot(std::sqrt(1 - share) * stddev, std::sqrt(share) * more.stddev,
                          std::sqrt(share * (1 - share)) * shift);
      mean += share * shift;
    }
  });
  Normalization normalization;
  for (const auto& [count, mean, stddev] : channels) {
    normalization.mean.push_back(mean);
    normalization.stddev.push_back(stddev > 0 ? stddev : 1);
  }
  return normalization;
}

TensorBatch gather(const TensorSplit& all, std::span<const std::int64_t> samples,
                   const Preprocessing& preprocessing) {
  const auto pick = [&](const TensorRows& rows) {
    const at::Tensor picked = rows.read(samples);
    return picked.is_floating_point() ? picked.to(preprocessing.dtype) : picked;
  };
  TensorBatch batch{.inputs = pick(all.inputs), .targets = pick(all.targets)};
  if (const std::optional<Normalization>& normalization = preprocessing.normalization) {
    std::vector<std::int64_t> by_channel(batch.inputs.dim(), 1);
    by_channel[1] = -1;
    batch.inputs.sub_(at::tensor(normalization->mean, preprocessing.dtype).view(by_channel))
        .div_(at::tensor(normalization->stddev, preprocessing.dtype).view(by_channel));
  }
  return batch;
}

}  // namespace millrace::experiments

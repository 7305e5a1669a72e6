#include "experiments/datasets/dataset.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <string_view>

#include "experiments/datasets/cifar10.h"
#include "experiments/datasets/image_folder.h"
#include "experiments/datasets/mnist.h"
#include "experiments/datasets/recognition.h"
#include "experiments/datasets/refusal.h"
#include "experiments/datasets/resize.h"
#include "experiments/datasets/shapes.h"

namespace millrace::experiments {
namespace {

std::int64_t apply_limit(std::string_view flag, std::optional<std::int64_t> limit,
                         std::int64_t available) {
  const std::int64_t count = limit.value_or(available);
  if (count > available) {
    throw InvalidArgument(
        fmt::format("{} {} asks for more than the data set has; give {} or fewer, or leave it out",
                    flag, count, available));
  }
  return count;
}

Dataset generate_dataset(const DataRequest& request) {
  if (!request.name.empty() && request.name != "shapes") {
    throw InvalidArgument(
        fmt::format("--dataset {} is not built in; give its folder with --data", request.name));
  }
  return make_shapes({request.test_only ? 0 : request.limits.train, request.limits.test});
}

Dataset read_dataset(const DataRequest& request) try {
  if (request.name == "shapes") {
    throw InvalidArgument("--dataset shapes is generated and reads no files; leave out --data");
  }
  const auto [name, place] = datasets::locate_dataset(request);
  Dataset data = name == "cifar10"  ? datasets::read_cifar10(place, request)
                 : name == "folder" ? datasets::read_image_folder(place, request)
                                    : datasets::read_mnist(place, name, request);
  if (data.test.size() == 0) {
    datasets::refuse(place, "has no test images");
  }
  if (data.train.size() == 0 && !request.test_only) {
    datasets::refuse(place, "has no training images");
  }
  // A reader that runs out of images gives those that there are.
  apply_limits(request.limits, {data.train.size(), data.test.size()});
  return data;
} catch (const std::filesystem::filesystem_error& error) {
  const std::filesystem::path& path = error.path1().empty() ? request.path : error.path1();
  datasets::refuse(path, "cannot be read: " + error.code().message());
}

}  // namespace

SampleCounts apply_limits(const SampleLimits& limits, const SampleCounts& available) {
  return {.train = apply_limit("--samples", limits.train, available.train),
          .test = apply_limit("--test-samples", limits.test, available.test)};
}

Dataset load_dataset(const DataRequest& request) {
  if (request.resolution.value_or(1) < 1) {
    throw InvalidArgument(fmt::format("--resolution {} is not positive", *request.resolution));
  }
  DataRequest needed = request;
  if (request.test_only) {
    needed.limits.train.reset();
  }
  Dataset data = request.path.empty() ? generate_dataset(needed) : read_dataset(needed);
  if (request.resolution) {
    datasets::resize_dataset(data, *request.resolution);
  }
  return data;
}

}  // namespace millrace::experiments

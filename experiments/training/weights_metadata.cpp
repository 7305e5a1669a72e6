#include "experiments/training/weights_metadata.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>

#include "experiments/output/json.h"

namespace millrace::experiments {
namespace {

constexpr const char* kResolutionKey = "resolution";
constexpr const char* kClassesKey = "classes";
constexpr const char* kHeldOutKey = "held_out_from";
constexpr const char* kLossKey = "loss";
constexpr const char* kSmoothingKey = "label_smoothing";

std::string class_list(const Corpus& data) {
  return Json(data.class_names())
      .dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

Json parse_entry(const std::string& text) {
  return Json::parse(text, nullptr, /*allow_exceptions=*/false);
}

}  // namespace

Metadata weights_metadata(const Config& config, const Corpus& data,
                          const Preprocessing& preprocessing) {
  Metadata metadata{{"format", "pt"},
                    {"format_version", "1"},
                    {"model", config.model},
                    {"dataset", data.title()}};
  if (preprocessing.normalization) {
    metadata.merge(to_metadata(*preprocessing.normalization));
  }
  if (const std::optional<std::int64_t> side = data.resolution()) {
    metadata[kResolutionKey] = fmt::to_string(*side);
  }
  if (!data.class_names().empty()) {
    metadata[kClassesKey] = class_list(data);
  }
  if (!data.held_out_from().empty()) {
    metadata[kHeldOutKey] = data.held_out_from();
  }
  if (!config.loss.empty() || data.classes() == 0) {
    metadata[kLossKey] = config.loss.empty() ? "mse" : config.loss;
  }
  if (config.label_smoothing > 0) {
    metadata[kSmoothingKey] = fmt::to_string(config.label_smoothing);
  }
  return metadata;
}

bool is_from_a_run(const Metadata& stored) {
  return stored.contains("format_version") && stored.contains("model") &&
         stored.contains("dataset");
}

WeightsExpect stored_expectations(const Metadata& stored) {
  WeightsExpect expected;
  if (!is_from_a_run(stored)) {
    return expected;
  }
  if (stored.contains(kResolutionKey)) {
    const Json side = parse_entry(stored.at(kResolutionKey));
    if (!side.is_number_integer() || side.get<std::int64_t>() < 1) {
      throw InvalidArgument(fmt::format(
          "the weights' metadata '{}' must be a positive whole number", kResolutionKey));
    }
    expected.resolution = side.get<std::int64_t>();
  }
  const Json names = stored.contains(kClassesKey) ? parse_entry(stored.at(kClassesKey)) : Json();
  if (names.is_array() && std::all_of(names.begin(), names.end(), std::mem_fn(&Json::is_string))) {
    names.get_to(expected.class_names);
  }
  expected.held_out_from = stored.contains(kHeldOutKey) ? stored.at(kHeldOutKey) : "";
  return expected;
}

Config with_stored_loss(Config config, const Metadata& stored) {
  if (!is_from_a_run(stored) || config.given.contains("--loss") ||
      config.given.contains("--label-smoothing")) {
    return config;
  }
  config.loss = stored.contains(kLossKey) ? stored.at(kLossKey) : "";
  const Json smoothing =
      parse_entry(stored.contains(kSmoothingKey) ? stored.at(kSmoothingKey) : "0");
  if (!smoothing.is_number() || smoothing < 0 || smoothing >= 1) {
    throw InvalidArgument(
        fmt::format("the weights' metadata '{}' must be a number from 0 to 1", kSmoothingKey));
  }
  config.label_smoothing = smoothing;
  return config;
}

std::optional<std::string> class_mismatch(const Metadata& stored, const Corpus& data) {
  if (!is_from_a_run(stored) || !stored.contains(kClassesKey) || data.class_names().empty()) {
    return std::nullopt;
  }
  const Json then = parse_entry(stored.at(kClassesKey));
  const Json now = parse_entry(class_list(data));
  if (!then.is_array() || then == now) {
    return std::nullopt;
  }
  const auto [theirs, ours] = std::mismatch(then.begin(), then.end(), now.begin(), now.end());
  return fmt::format("class {} of the weights is {}, but that of the data is {}",
                     theirs - then.begin(), theirs == then.end() ? "absent" : theirs->dump(),
                     ours == now.end() ? "absent" : ours->dump());
}

}  // namespace millrace::experiments

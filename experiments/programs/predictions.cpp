#include "experiments/programs/predictions.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <cmath>
#include <iomanip>
#include <sstream>

#include "experiments/results/run_folder.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

constexpr std::string_view kPredictionsHeader = "name,class,probability\n";

}  // namespace

void require_room_for_predictions(const Config& config) {
  const std::filesystem::path& path = config.predictions;
  std::error_code ignored;
  if (std::filesystem::exists(std::filesystem::symlink_status(path, ignored))) {
    const bool is_ours = file_starts_with(path, kPredictionsHeader);
    if (!is_ours || !config.overwrite) {
      throw InvalidArgument(fmt::format("--predictions {} is there already; give another file{}",
                                        path.string(), is_ours ? ", or --overwrite" : ""));
    }
  }
  if (!path.has_filename() || is_run_file_name(path.filename().string())) {
    throw InvalidArgument(
        fmt::format("--predictions cannot be {}; give a file of its own, such as predictions.csv",
                    path.string()));
  }
  require_writable(std::filesystem::absolute(path).parent_path(), "--predictions");
}

Predictions::Predictions(const Dataset& data) : data_(data), text_(kPredictionsHeader) {}

void Predictions::add(const at::Tensor& logits) {
  const auto [highest, classes] = logits.to(at::kDouble).softmax(1).max(1);
  const std::vector<std::string>& names = data_.class_names();
  for (std::int64_t row = 0; row < logits.size(0); ++row) {
    const auto label = classes[row].item<std::int64_t>();
    const auto probability = highest[row].item<double>();
    are_finite_ = are_finite_ && std::isfinite(probability);
    text_ += fmt::format("{},{},{:.6g}\n", csv_text(data_.test_name(samples_++)),
                         label < std::ssize(names) ? csv_text(names[label]) : fmt::to_string(label),
                         probability);
  }
}

void Predictions::write(const std::filesystem::path& path) const {
  io::create_folder(std::filesystem::absolute(path).parent_path());
  io::write_atomically(path, text_);
}

std::string csv_text(std::string text) {
  const std::size_t first = text.find_first_not_of(' ');
  if (first != std::string::npos && text.find_first_of("=+-@\t\r\n", first) == first) {
    text.insert(0, "'");
  }
  // Some spreadsheets split at semicolons and tabs too.
  if (text.find_first_of(",;\"\t\r\n") == std::string::npos) {
    return text;
  }
  std::ostringstream quoted;
  quoted << std::quoted(text, '"', '"');
  return quoted.str();
}

}  // namespace millrace::experiments

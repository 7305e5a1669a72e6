#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string>
#include <vector>

#include "experiments/results/report/results.h"

// Readers that take what they can: a damaged file must not cost a run the rest of its report.

namespace millrace::experiments::report {

using Document = nlohmann::ordered_json;

/// Not an object, if the file is absent or damaged.
Document read_json(const std::filesystem::path& file);

// Null, no items, "" and kUnknown stand for what is absent or of another type.
const Document& member(const Document& object, const char* key);
const Document::array_t& items(const Document& list);
std::string text_of(const Document& value);
double number_of(const Document& value);

std::vector<Evaluation> read_metrics(const std::filesystem::path& file);
/// From the Trace Event Format. Tracks on which nothing happened are left out.
std::vector<Track> read_tracks(const std::filesystem::path& file);

}  // namespace millrace::experiments::report

#pragma once

#include <string>

#include "experiments/output/metrics.h"

// TensorBoard's event files: a header, then the records of each row.

namespace millrace::experiments {

/// TensorBoard reads a folder's files in the order of their names, which hold the present time.
std::string event_file_name();
/// Whether it is one of those, and not another program's.
bool is_event_file_name(const std::string& name);
std::string event_file_header();
// Scalars, at the row's step.
std::string event_records(const Metrics& metrics);
std::string event_records(const TrainRow& row);

}  // namespace millrace::experiments

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace millrace::experiments::formats {

// What the name of a folder or file says about its part in a data set.

enum class Part : std::uint8_t { none, train, validation, test, unlabelled };

/// Of such as "train", "seg_test", "ValidationSet" or "val2017".
Part part_named(const std::string& name);

/// What is left of a name without the word for its part: "mnist" of "mnist_train".
std::string rest_of_name(const std::string& name);

/// The path whose stem names `part`. Of several, the one with nothing else in its name wins. Throws
/// InvalidArgument if that does not decide.
std::optional<std::filesystem::path> path_of_part(std::span<const std::filesystem::path> paths,
                                                  Part part);

// Choosing some of a data set's samples, so that each class gets its part.

/// The samples' indices in round-robin order of their classes.
std::vector<std::int64_t> in_turns(std::span<const std::int64_t> labels);

/// The first `count` samples. If they are sorted by class, it takes them round-robin, so that no
/// class is missing.
std::vector<std::int64_t> first_samples(std::span<const std::int64_t> labels, std::int64_t count);

/// Marks the last tenth of each class, rounded so that they add up to a tenth of all, and at least
/// one sample.
std::vector<bool> last_tenth_of_each_class(std::span<const std::int64_t> labels);

}  // namespace millrace::experiments::formats

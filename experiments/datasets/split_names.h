#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

// What the name of a folder or file says about its part in a data set.

namespace millrace::experiments::datasets {

enum class Part : std::uint8_t { none, train, validation, test, unlabelled };

/// Of such as "train", "seg_test", "ValidationSet" or "val2017".
Part part_named(const std::string& name);

/// What is left of a name without the word for its part: "mnist" of "mnist_train".
std::string rest_of_name(const std::string& name);

/// The one of `paths` whose stem names `part`. Of several, that which says nothing more wins; if
/// there is none such, it throws InvalidArgument.
std::optional<std::filesystem::path> path_of_part(std::span<const std::filesystem::path> paths,
                                                  Part part);

}  // namespace millrace::experiments::datasets

#pragma once

#include <millrace/model.h>

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace millrace {

/// Loads onto the CPU a file that Python's `millrace.export` has written. Its input is the
/// example's tensors, in their order. The file can call only tensor operators. Throws
/// InvalidArgument, naming the file and what is wrong with it.
///
/// With `defers`, the parameters are placeholders, and each process reads only its own.
Model load_model(const std::filesystem::path& path, bool defers = false);

/// Zeros with the dtypes and shapes of the example that such a file was exported with.
std::vector<at::Tensor> load_example_input(const std::filesystem::path& path);

/// The layers of an exported graph that is not in a file. They compute with the given tensors
/// themselves. Unless `is_trusted`, the graph may call only what a file may.
std::vector<Layer> import_graph(std::string_view text,
                                const std::map<std::string, at::Tensor>& tensors,
                                bool is_trusted = false);

}  // namespace millrace

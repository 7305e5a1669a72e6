#pragma once

// Opens a TorchScript file, or says what the file is instead.

#include <millrace/error.h>

#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>
#include <torch/csrc/jit/serialization/import.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <system_error>

namespace millrace::script {

inline constexpr std::string_view kHowToSave = "torch.jit.script(model).save(path)";

[[noreturn]] inline void refuse(const std::filesystem::path& path, std::string_view reason) {
  throw InvalidArgument(fmt::format("model file '{}' {}", path.string(), reason));
}

/// The first line with text in it. libtorch follows it with source excerpts and backtraces.
inline std::string headline(std::string_view message) {
  message.remove_prefix(std::min(message.find_first_not_of(" \n"), message.size()));
  message = message.substr(0, message.find('\n'));
  return std::string(message.substr(0, message.find_last_not_of(" .:") + 1));
}

enum class FileKind : std::uint8_t { script, pickle, broken_zip, other };

inline FileKind recognize(std::ifstream& file) {
  std::string magic(2, '\0');
  file.read(magic.data(), std::ssize(magic));
  if (magic == "\x80\x02") {  // What torch.save wrote before it used zip archives.
    return FileKind::pickle;
  }
  if (magic != "PK") {
    return FileKind::other;
  }
  try {
    caffe2::serialize::PyTorchStreamReader zip(&file);
    if (zip.hasRecord("constants.pkl")) {
      return FileKind::script;
    }
    return zip.hasRecord("data.pkl") ? FileKind::pickle : FileKind::other;
  } catch (const c10::Error&) {
    return FileKind::broken_zip;
  }
}

inline void check_is_script(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(path, error);
  if (status.type() == std::filesystem::file_type::not_found) {
    refuse(path, fmt::format("does not exist; check the path, or write it with {}", kHowToSave));
  }
  if (std::filesystem::is_directory(status)) {
    refuse(path, fmt::format("is a folder; name the file that {} wrote", kHowToSave));
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    refuse(path, "cannot be read; check its permissions");
  }
  switch (recognize(file)) {
    case FileKind::script:
      return;
    case FileKind::pickle:
      refuse(path, fmt::format("was written by torch.save, so it holds a state_dict or a pickled "
                               "model but no code; save the model with {}",
                               kHowToSave));
    case FileKind::broken_zip:
      refuse(path, fmt::format("is cut off, damaged, or a zip archive of another kind; copy it "
                               "again, or write it with {}",
                               kHowToSave));
    case FileKind::other:
      refuse(path, fmt::format("is not a TorchScript file; save the model with {}", kHowToSave));
  }
}

inline torch::jit::Module read_archive(const std::filesystem::path& path) {
  check_is_script(path);
  try {
    return torch::jit::load(path.string(), at::kCPU);
  } catch (const std::exception& error) {
    refuse(path, fmt::format("cannot be loaded: {}. Save it again with a PyTorch no newer than "
                             "this libtorch, and without custom operators",
                             headline(error.what())));
  }
}

}  // namespace millrace::script

#pragma once

#include <millrace/safetensors.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "runtime/util/file.h"
#include "runtime/util/tensors.h"

// Safetensors files a tensor at a time, for state that no process holds whole.

namespace millrace {

/// One tensor, as a header describes it.
struct TensorEntry {
  std::string name{};
  at::ScalarType type{};
  std::vector<std::int64_t> shape{};
  /// Its bytes, counted from the start of the file.
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  /// Their CRC-32C, where that is said to be set.
  std::uint32_t checksum = 0;

  friend auto fields_of(TensorEntry& self) {
    return std::tie(self.name, self.type, self.shape, self.begin, self.end, self.checksum);
  }
};

using TensorEntries = std::map<std::string, TensorEntry>;

/// The memory of a contiguous CPU tensor.
inline std::string_view bytes_in(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

/// Keeps the file open. Throws as `read_safetensors` does. Any thread may call it.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const std::filesystem::path& path);

  [[nodiscard]] const std::map<std::string, std::string>& metadata() const { return metadata_; }
  [[nodiscard]] const TensorEntries& entries() const { return entries_; }
  /// A placeholder for each tensor.
  [[nodiscard]] TensorMap describe() const;
  at::Tensor read(const std::string& name);
  /// Reads the tensor's bytes, or only its first, a block at a time.
  std::uint32_t checksum_of(const std::string& name, std::uint64_t most_bytes = UINT64_MAX);

 private:
  std::mutex mutex_;
  io::InputFile file_;
  std::map<std::string, std::string> metadata_;
  TensorEntries entries_;
};

/// Like `read_safetensors`, but the tensors are read-only, and take memory only as the kernel
/// likes.
TensorFile map_safetensors(const std::filesystem::path& path);

/// Starts a file for tensors of these shapes and dtypes: writes its header, and says where each
/// goes. Throws InvalidArgument for a tensor that the format cannot hold, or Error.
TensorEntries write_header(const io::AtomicFile& file, const TensorFile& described);

}  // namespace millrace

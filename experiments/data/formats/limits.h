#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace millrace::experiments::formats {

// What the readers refuse to go beyond. docs/data.md states the same figures.

inline constexpr std::int64_t kMebibyte = 1 << 20;

inline constexpr std::int64_t kMaxImagePixels = 100'000'000;
/// After decompression.
inline constexpr std::int64_t kMaxIdxBytes = 1024 * kMebibyte;
inline constexpr std::int64_t kMaxArchiveBytes = 512 * kMebibyte;
inline constexpr std::int64_t kMaxBatchFileBytes = 64 * kMebibyte;
inline constexpr std::int64_t kMaxPickleOpcodes = 1'000'000;

/// No byte of gzip or PNG data can stand for more bytes than this.
inline constexpr std::int64_t kMaxDeflateRatio = 1032;

/// Throws InvalidArgument. `cause` continues a sentence that begins with the path.
[[noreturn]] void refuse(const std::filesystem::path& path, std::string_view cause);

/// Text from inside a file, made short and harmless enough for a terminal.
std::string excerpt(std::string_view text);

}  // namespace millrace::experiments::formats

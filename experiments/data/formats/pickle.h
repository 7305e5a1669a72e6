#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace millrace::experiments::formats {

/// A node of a pickle's graph, which may have cycles.
struct PickleValue {
  enum class Kind { none, integer, text, sequence, dict, call };

  Kind kind = Kind::none;
  /// Also a bool.
  std::int64_t integer = 0;
  /// Bytes or UTF-8. For a call, the name of the function, without its module.
  std::string_view text{};
  /// A dict's keys and values in turn. A call's arguments, and then the state that it is given.
  std::vector<const PickleValue*> items{};
};

/// A pickle of protocol 2 to 5, as data: a call is recorded and never made. Any function but those
/// that stand for bytes and NumPy arrays is refused all the same.
class Pickle {
 public:
  /// `bytes` must outlive this. Throws InvalidArgument, naming `origin`.
  Pickle(std::string_view bytes, const std::filesystem::path& origin);
  ~Pickle() = default;
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;
  Pickle(Pickle&&) = delete;
  Pickle& operator=(Pickle&&) = delete;

  [[nodiscard]] const PickleValue& root() const { return *root_; }

 private:
  std::deque<PickleValue> values_;
  const PickleValue* root_;
};

/// What a pickle says about a NumPy array. The caller checks `bytes` against the rest.
struct PickledArray {
  /// Kind and width, such as "u1".
  std::string dtype;
  std::vector<std::int64_t> shape;
  bool column_major;
  std::string bytes;
};

/// Nothing if `value` is not an array.
std::optional<PickledArray> pickled_array(const PickleValue& value);

/// The content of a string or of bytes. Nothing if `value` is neither, or is longer than `most`.
std::optional<std::string> pickled_bytes(const PickleValue& value,
                                         std::size_t most = std::string::npos);

}  // namespace millrace::experiments::formats

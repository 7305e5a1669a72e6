// The format: the length of a JSON header as 8 little-endian bytes, the header, then the tensors'
// bytes, row-major, with no gaps. The header maps each name to its dtype, shape and byte range.

#include "runtime/util/safetensors.h"

#include <millrace/error.h>
#include <millrace/safetensors.h>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/util/crc32c.h"
#include "runtime/util/file.h"

namespace millrace {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "bytes are copied as they are");

constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;
constexpr std::string_view kMetadataKey = "__metadata__";

struct Dtype {
  std::string_view name;
  at::ScalarType type;
};

constexpr std::array kDtypes{
    Dtype{"F64", at::kDouble},
    Dtype{"F32", at::kFloat},
    Dtype{"F16", at::kHalf},
    Dtype{"BF16", at::kBFloat16},
    Dtype{"F8_E4M3", at::kFloat8_e4m3fn},
    Dtype{"F8_E5M2", at::kFloat8_e5m2},
    Dtype{"C64", at::kComplexFloat},
    Dtype{"I64", at::kLong},
    Dtype{"I32", at::kInt},
    Dtype{"I16", at::kShort},
    Dtype{"I8", at::kChar},
    Dtype{"U64", at::kUInt64},
    Dtype{"U32", at::kUInt32},
    Dtype{"U16", at::kUInt16},
    Dtype{"U8", at::kByte},
    Dtype{"BOOL", at::kBool},
};

/// Thrown with the cause alone; `read_safetensors` adds the file's name.
class Damaged : public Error {
 public:
  using Error::Error;
};

json read_header(io::InputFile& file, std::uint64_t& data_bytes) {
  if (file.size() < kLengthBytes) {
    throw Damaged(fmt::format("it has only {} bytes", file.size()));
  }
  const std::string start = file.read(kLengthBytes);
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > std::min(file.size() - kLengthBytes, kMaxHeaderBytes)) {
    if (start.starts_with("PK\x03\x04") || start.starts_with("\x80\x02")) {
      throw Damaged(
          "it looks like a file from torch.save; save the state_dict() with "
          "safetensors.torch.save_file instead");
    }
    throw Damaged(fmt::format("its header claims {} bytes, in a file of {}", length, file.size()));
  }
  json header = json::parse(file.read(length), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) {
    throw Damaged("its header is not a JSON object");
  }
  data_bytes = file.size() - kLengthBytes - length;
  return header;
}

std::map<std::string, std::string> parse_metadata(const json& metadata) {
  const auto is_text = [](const json& value) { return value.is_string(); };
  if (metadata.is_null()) {
    return {};
  }
  if (!metadata.is_object() || !std::all_of(metadata.begin(), metadata.end(), is_text)) {
    throw Damaged("its metadata does not map text to text");
  }
  return metadata.get<std::map<std::string, std::string>>();
}

std::vector<std::int64_t> parse_sizes(const std::string& name, const json& entry, const char* key) {
  const auto is_size = [](const json& value) {
    return value.is_number_unsigned() && std::in_range<std::int64_t>(value.get<std::uint64_t>());
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    throw Damaged(fmt::format("tensor '{}' has no valid {}", name, key));
  }
  return list->get<std::vector<std::int64_t>>();
}

at::ScalarType parse_dtype(const std::string& name, const json& entry) {
  const auto field = entry.find("dtype");
  if (field == entry.end() || !field->is_string()) {
    throw Damaged(fmt::format("tensor '{}' has no valid dtype", name));
  }
  const auto text = field->get<std::string>();
  const auto* dtype = std::ranges::find(kDtypes, text, &Dtype::name);
  if (dtype == kDtypes.end()) {
    throw Damaged(fmt::format("tensor '{}' has the unknown dtype '{}'", name, text));
  }
  return dtype->type;
}

std::int64_t bytes_of(const std::string& name, at::ScalarType type, at::IntArrayRef shape) {
  // An empty tensor has strides too, so a size of 0 does not excuse the others from fitting.
  auto bytes = static_cast<std::int64_t>(c10::elementSize(type));
  for (const std::int64_t size : shape) {
    if (size > std::numeric_limits<std::int64_t>::max() / bytes) {
      throw Damaged(fmt::format("tensor '{}' has an impossibly large shape", name));
    }
    bytes *= std::max<std::int64_t>(size, 1);
  }
  return std::ranges::find(shape, 0) == shape.end() ? bytes : 0;
}

TensorEntry parse_entry(const std::string& name, const json& entry) {
  const at::ScalarType type = parse_dtype(name, entry);
  std::vector<std::int64_t> shape = parse_sizes(name, entry, "shape");
  const std::vector<std::int64_t> range = parse_sizes(name, entry, "data_offsets");
  if (range.size() != 2 || range[1] - range[0] != bytes_of(name, type, shape)) {
    throw Damaged(fmt::format("the data_offsets of tensor '{}' do not fit its shape", name));
  }
  return {name, type, std::move(shape), static_cast<std::uint64_t>(range[0]),
          static_cast<std::uint64_t>(range[1])};
}

/// The entries, in the order of their offsets, must cover the data exactly.
void check_coverage(const std::vector<TensorEntry>& entries, std::uint64_t data_bytes) {
  std::uint64_t covered = 0;
  for (const TensorEntry& entry : entries) {
    if (entry.begin != covered) {
      throw Damaged(fmt::format("tensor '{}' overlaps another or follows a gap", entry.name));
    }
    covered = entry.end;
  }
  if (covered > data_bytes) {
    throw Damaged(fmt::format("it is cut off after {} of {} bytes of data; copy it again",
                              data_bytes, covered));
  }
  if (covered < data_bytes) {
    throw Damaged(fmt::format("{} stray bytes follow its last tensor", data_bytes - covered));
  }
}

}  // namespace

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) try : file_(path) {
  std::uint64_t data_bytes = 0;
  const json header = read_header(file_, data_bytes);
  std::vector<TensorEntry> entries;
  for (const auto& [name, value] : header.get_ref<const json::object_t&>()) {
    if (name == kMetadataKey) {
      metadata_ = parse_metadata(value);
    } else {
      entries.push_back(parse_entry(name, value));
    }
  }
  std::ranges::sort(entries, {},
                    [](const TensorEntry& each) { return std::pair(each.begin, each.end); });
  check_coverage(entries, data_bytes);
  for (TensorEntry& entry : entries) {
    entry.begin += file_.size() - data_bytes;
    entry.end += file_.size() - data_bytes;
    entries_[entry.name] = entry;
  }
} catch (const Damaged& cause) {
  throw InvalidArgument(
      fmt::format("{} is not a valid safetensors file: {}", path.string(), cause.what()));
}

TensorMap SafetensorsReader::describe() const {
  TensorMap described;
  for (const auto& [name, entry] : entries_) {
    described[name] = placeholder(entry.shape, entry.type);
  }
  return described;
}

at::Tensor SafetensorsReader::read(const std::string& name) {
  const TensorEntry& entry = entries_.at(name);
  at::Tensor tensor = at::empty(entry.shape, entry.type);
  const std::lock_guard lock(mutex_);
  file_.seek(entry.begin);
  file_.read(tensor.data_ptr(), entry.end - entry.begin);
  return tensor;
}

std::uint32_t SafetensorsReader::checksum_of(const std::string& name, std::uint64_t most_bytes) {
  constexpr std::uint64_t kBlock = 1 << 20;
  const TensorEntry& entry = entries_.at(name);
  const std::lock_guard lock(mutex_);
  file_.seek(entry.begin);
  std::uint32_t checksum = 0;
  const std::uint64_t bytes = std::min(entry.end - entry.begin, most_bytes);
  for (std::uint64_t done = 0; done < bytes; done += kBlock) {
    checksum = crc32c(file_.read(std::min(kBlock, bytes - done)), checksum);
  }
  return checksum;
}

TensorFile read_safetensors(const std::filesystem::path& path) {
  SafetensorsReader reader(path);
  TensorFile content{.metadata = reader.metadata()};
  for (const auto& [name, entry] : reader.entries()) {
    content.tensors[name] = reader.read(name);
  }
  return content;
}

TensorFile map_safetensors(const std::filesystem::path& path) {
  SafetensorsReader reader(path);
  const std::shared_ptr<char> memory = io::map_file(path, std::filesystem::file_size(path));
  TensorFile content{.metadata = reader.metadata()};
  for (const auto& [name, entry] : reader.entries()) {
    const bool is_aligned = entry.begin % c10::elementSize(entry.type) == 0;
    content.tensors[name] = is_aligned ? at::from_blob(
                                             memory.get() + entry.begin, entry.shape,
                                             [memory](void* /*first*/) {}, entry.type)
                                       : reader.read(name);
  }
  return content;
}

TensorEntries write_header(const io::AtomicFile& file, const TensorFile& described) {
  // Widest elements first, so that each tensor is aligned for readers that map the file.
  std::vector<std::pair<std::string, at::Tensor>> tensors(described.tensors.begin(),
                                                          described.tensors.end());
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const auto& each) { return each.second.element_size(); });
  json header = json::object();
  if (!described.metadata.empty()) {
    header[std::string(kMetadataKey)] = described.metadata;
  }
  TensorEntries entries;
  std::uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto* dtype = std::ranges::find(kDtypes, tensor.scalar_type(), &Dtype::type);
    if (dtype == kDtypes.end() || name == kMetadataKey) {
      throw InvalidArgument(fmt::format("safetensors cannot hold a {} tensor named '{}'",
                                        c10::toString(tensor.scalar_type()), name));
    }
    const std::uint64_t begin = std::exchange(offset, offset + tensor.nbytes());
    entries[name] = {name, dtype->type, tensor.sizes().vec(), begin, offset};
    header[name] = {
        {"dtype", dtype->name}, {"shape", tensor.sizes().vec()}, {"data_offsets", {begin, offset}}};
  }
  std::string text = header.dump(-1, ' ', /*ensure_ascii=*/false, json::error_handler_t::replace);
  text.append((kLengthBytes - (text.size() % kLengthBytes)) % kLengthBytes, ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{text.size()});
  text.insert(0, length.data(), length.size());
  file.write(0, text);
  for (auto& [name, entry] : entries) {
    entry.begin += text.size();
    entry.end += text.size();
  }
  return entries;
}

void write_safetensors(const std::filesystem::path& path, const TensorFile& content) {
  const io::AtomicFile file(path);
  for (const auto& [name, entry] : write_header(file, content)) {
    file.write(entry.begin, bytes_in(content.tensors.at(name).detach().cpu().contiguous()));
  }
  file.commit();
}

}  // namespace millrace

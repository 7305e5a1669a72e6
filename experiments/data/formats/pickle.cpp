#include "experiments/data/formats/pickle.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "experiments/data/formats/limits.h"

namespace millrace::experiments::formats {
namespace {

// A pickle is a program for a stack machine. Python's pickletools module describes the opcodes.

// clang-format off
enum class Opcode : unsigned char {
  proto = 0x80, frame = 0x95, stop = '.', mark = '(',
  none = 'N', newtrue = 0x88, newfalse = 0x89,
  binint1 = 'K', binint2 = 'M', binint = 'J', long1 = 0x8a,
  short_binstring = 'U', short_binbytes = 'C', short_binunicode = 0x8c,
  binstring = 'T', binbytes = 'B', binunicode = 'X', bytearray8 = 0x96, readonly_buffer = 0x98,
  empty_tuple = ')', tuple1 = 0x85, tuple2 = 0x86, tuple3 = 0x87, tuple = 't',
  empty_list = ']', append = 'a', appends = 'e',
  empty_dict = '}', setitem = 's', setitems = 'u',
  binput = 'q', long_binput = 'r', memoize = 0x94, binget = 'h', long_binget = 'j',
  global = 'c', stack_global = 0x93, reduce = 'R', build = 'b',
};
// clang-format on

constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kKnownFunctions{{
    {"_codecs", "encode"},
    {"numpy", "dtype"},
    {"numpy", "ndarray"},
    {"numpy.core.multiarray", "_reconstruct"},
    {"numpy._core.multiarray", "_reconstruct"},
    {"numpy.core.numeric", "_frombuffer"},
    {"numpy._core.numeric", "_frombuffer"},
}};

class PickleMachine {
 public:
  PickleMachine(std::string_view bytes, const std::filesystem::path& origin,
                std::deque<PickleValue>& values)
      : rest_(bytes), origin_(origin), values_(values) {}

  const PickleValue* run() {
    if (!rest_.starts_with(static_cast<char>(Opcode::proto))) {
      refuse(origin_, "is not a pickle of protocol 2 or later");
    }
    for (std::int64_t count = 0; count < kMaxPickleOpcodes; ++count) {
      const auto opcode = static_cast<Opcode>(take_unsigned(1));
      if (opcode == Opcode::stop) {
        return &top();
      }
      execute(opcode);
    }
    refuse(origin_, fmt::format("has more than the limit of {} opcodes", kMaxPickleOpcodes));
  }

 private:
  using Kind = PickleValue::Kind;
  using Items = std::vector<const PickleValue*>;

  void execute(Opcode opcode) {
    using enum Opcode;
    // clang-format off
    switch (opcode) {
      case proto: take(1); break;
      case frame: take(8); break;
      case mark: marks_.push_back(stack_.size()); break;

      case none: push({}); break;
      case newtrue: case newfalse: push_integer(opcode == newtrue ? 1 : 0); break;
      case binint1: push_integer(take_unsigned(1)); break;
      case binint2: push_integer(take_unsigned(2)); break;
      case binint: push_integer(take_signed(4)); break;
      case long1: push_integer(take_signed(take_unsigned(1))); break;
      case short_binstring: case short_binbytes: case short_binunicode: push_text(1); break;
      case binstring: case binbytes: case binunicode: push_text(4); break;
      case bytearray8: push_text(8); break;
      case readonly_buffer: break;

      case empty_tuple: case empty_list: push_sequence({}); break;
      case tuple1: push_sequence(pop(1)); break;
      case tuple2: push_sequence(pop(2)); break;
      case tuple3: push_sequence(pop(3)); break;
      case tuple: push_sequence(pop_to_mark()); break;
      case append: extend(Kind::sequence, pop(1)); break;
      case appends: extend(Kind::sequence, pop_to_mark()); break;
      case empty_dict: push({.kind = Kind::dict}); break;
      case setitem: extend(Kind::dict, pop(2)); break;
      case setitems: extend(Kind::dict, pop_to_mark()); break;

      case binput: remember(take_unsigned(1)); break;
      case long_binput: remember(take_unsigned(4)); break;
      case memoize: remember(memo_.size()); break;
      case binget: recall(take_unsigned(1)); break;
      case long_binget: recall(take_unsigned(4)); break;

      case global: push_function_named_in_place(); break;
      case stack_global: push_function_named_by(pop(2)); break;
      case reduce: push_call(pop(2)); break;
      case build: extend(Kind::call, pop(1)); break;

      default: refuse_opcode(opcode);
    }
    // clang-format on
  }

  [[noreturn]] void refuse_opcode(Opcode opcode) const {
    refuse(origin_, fmt::format("has the pickle opcode {:#04x}, which plain data does not need",
                                static_cast<int>(opcode)));
  }

  void require(bool condition) const {
    if (!condition) {
      refuse(origin_, "is a damaged pickle; get it again");
    }
  }

  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) {
      refuse(origin_, "is cut off: the pickle claims more than the file holds");
    }
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

  std::uint64_t take_unsigned(std::size_t width) {
    require(width <= sizeof(std::uint64_t));
    std::uint64_t number = 0;
    for (unsigned shift = 0; const char byte : take(width)) {
      number |= std::uint64_t{static_cast<unsigned char>(byte)} << shift;
      shift += 8;
    }
    return number;
  }

  /// In two's complement.
  std::uint64_t take_signed(std::size_t width) {
    const std::uint64_t number = take_unsigned(width);
    const std::uint64_t sign = width == 0 ? 0 : std::uint64_t{1} << ((8 * width) - 1);
    return (number ^ sign) - sign;
  }

  std::string_view take_line() {
    const std::string_view line = take(rest_.find('\n'));
    take(1);
    return line;
  }

  void push(PickleValue value) { stack_.push_back(&values_.emplace_back(std::move(value))); }
  void push_sequence(Items items) { push({.kind = Kind::sequence, .items = std::move(items)}); }
  void push_integer(std::uint64_t bits) {
    push({.kind = Kind::integer, .integer = static_cast<std::int64_t>(bits)});
  }
  void push_text(std::size_t width) {
    push({.kind = Kind::text, .text = take(take_unsigned(width))});
  }

  /// A function is a call that has no arguments yet.
  void push_function(std::string_view module, std::string_view name) {
    if (std::ranges::count(kKnownFunctions, std::pair(module, name)) == 0) {
      refuse(origin_, fmt::format("would run {} in Python, which plain data does not need",
                                  excerpt(fmt::format("{}.{}", module, name))));
    }
    push({.kind = Kind::call, .text = name});
  }
  void push_function_named_by(const Items& texts) { push_function(texts[0]->text, texts[1]->text); }
  void push_function_named_in_place() {
    const std::string_view module = take_line();
    push_function(module, take_line());
  }

  void push_call(const Items& operands) {
    const PickleValue& function = *operands[0];
    const PickleValue& arguments = *operands[1];
    // Without a bound, a few bytes could copy one long list over and over.
    constexpr std::size_t kMostArguments = 8;
    require(function.kind == Kind::call && arguments.kind == Kind::sequence &&
            arguments.items.size() <= kMostArguments);
    push({.kind = Kind::call, .text = function.text, .items = arguments.items});
  }

  PickleValue& top() {
    require(!stack_.empty());
    return *stack_.back();
  }

  Items pop(std::size_t count) {
    require(count <= stack_.size());
    Items items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Items pop_to_mark() {
    require(!marks_.empty() && marks_.back() <= stack_.size());
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  void extend(Kind kind, const Items& items) {
    PickleValue& value = top();
    require(value.kind == kind && (kind != Kind::dict || items.size() % 2 == 0));
    value.items.insert(value.items.end(), items.begin(), items.end());
  }

  void remember(std::uint64_t key) { memo_[key] = &top(); }
  void recall(std::uint64_t key) {
    require(memo_.contains(key));
    stack_.push_back(memo_[key]);
  }

  std::string_view rest_;
  const std::filesystem::path& origin_;
  std::deque<PickleValue>& values_;
  std::vector<PickleValue*> stack_;
  std::vector<std::size_t> marks_;
  std::map<std::uint64_t, PickleValue*> memo_;
};

bool is_call(const PickleValue& value, std::string_view function, std::size_t least_items) {
  return value.kind == PickleValue::Kind::call && value.text == function &&
         value.items.size() >= least_items;
}

/// Protocol 2 has no bytes, so Python 3 writes each as the character with that number, in UTF-8.
std::string latin1_of(std::string_view utf8) {
  std::string bytes;
  bytes.reserve(utf8.size());
  unsigned high_bits = 0;
  for (const char each : utf8) {
    const unsigned byte = static_cast<unsigned char>(each);
    if (byte >= 0xc0) {
      high_bits = byte << 6U;
    } else {
      bytes.push_back(static_cast<char>(byte < 0x80 ? byte : high_bits | (byte & 0x3fU)));
    }
  }
  return bytes;
}

std::optional<PickledArray> array_from(const PickleValue& dtype, const PickleValue& shape,
                                       bool column_major, const PickleValue& content) {
  std::optional<std::string> bytes = pickled_bytes(content);
  if (!bytes || !is_call(dtype, "dtype", 1) || shape.kind != PickleValue::Kind::sequence) {
    return std::nullopt;
  }
  PickledArray array{std::string(dtype.items[0]->text), {}, column_major, *std::move(bytes)};
  for (const PickleValue* size : shape.items) {
    array.shape.push_back(size->integer);
  }
  return array;
}

}  // namespace

Pickle::Pickle(std::string_view bytes, const std::filesystem::path& origin)
    : root_(PickleMachine(bytes, origin, values_).run()) {}

std::optional<PickledArray> pickled_array(const PickleValue& value) {
  // Protocol 5: _frombuffer(content, dtype, shape, order).
  if (is_call(value, "_frombuffer", 4)) {
    const auto& arguments = value.items;
    return array_from(*arguments[1], *arguments[2], arguments[3]->text == "F", *arguments[0]);
  }
  // Before it: an empty array, whose state is (version, shape, dtype, column-major, content).
  if (is_call(value, "_reconstruct", 4) && value.items.back()->items.size() == 5) {
    const auto& state = value.items.back()->items;
    return array_from(*state[2], *state[1], state[3]->integer != 0, *state[4]);
  }
  return std::nullopt;
}

std::optional<std::string> pickled_bytes(const PickleValue& value, std::size_t most) {
  const bool encoded = is_call(value, "encode", 1);
  const PickleValue& text = encoded ? *value.items[0] : value;
  if (text.kind != PickleValue::Kind::text || text.text.size() > most) {
    return std::nullopt;
  }
  return encoded ? latin1_of(text.text) : std::string(text.text);
}

}  // namespace millrace::experiments::formats

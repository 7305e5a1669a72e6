#include "experiments/cli/help.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "experiments/output/table.h"

namespace millrace::experiments {
namespace {

std::string help_of(const CLI::Option& option) {
  constexpr std::size_t kIndent = 28;
  std::string text = fmt::format("  --{}", fmt::join(option.get_lnames(), ", --"));
  if (option.get_expected_max() > 0) {
    text += " " + option.get_type_name();
  }
  for (const std::string& line : wrapped(option.get_description(), kColumns - kIndent)) {
    const std::size_t taken = text.size() - (text.rfind('\n') + 1);
    text +=
        taken < kIndent - 1 ? std::string(kIndent - taken, ' ') : "\n" + std::string(kIndent, ' ');
    text += line;
  }
  return text;
}

}  // namespace

std::string help_text(const CLI::App& app, const std::string& example) {
  std::string text =
      fmt::format("{}\n\nUsage: {} [OPTIONS]\n",
                  fmt::join(wrapped(app.get_description(), kColumns), "\n"), app.get_name());
  for (const std::string& group : app.get_groups()) {
    text += fmt::format("\n{}:\n", group);
    for (const CLI::Option* option : app.get_options()) {
      text += option->get_group() == group ? help_of(*option) + "\n" : "";
    }
  }
  return fmt::format("{}\nExample:\n  {}", text,
                     fmt::join(wrapped(app.get_name() + " " + example, kColumns - 6), " \\\n    "));
}

}  // namespace millrace::experiments

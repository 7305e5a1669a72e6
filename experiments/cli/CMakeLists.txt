millrace_add_library(millrace_cli
  SOURCES command_line.cpp config_file.cpp console.cpp flags.cpp parsers.cpp process.cpp table.cpp
  DEPENDS
    millrace::millrace millrace_models
    CLI11::CLI11 yaml-cpp::yaml-cpp millrace_fmt nlohmann_json::nlohmann_json)
millrace_unity(millrace_cli)
# None of it is on a hot path, and this compiles much faster.
target_compile_options(millrace_cli PRIVATE -Og)

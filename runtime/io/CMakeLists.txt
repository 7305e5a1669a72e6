millrace_add_library(millrace_file SOURCES file.cpp DEPENDS millrace_fmt)

millrace_add_library(millrace_io
  SOURCES safetensors.cpp
  DEPENDS millrace_file millrace::torch millrace_fmt nlohmann_json::nlohmann_json)
millrace_unity(millrace_io)

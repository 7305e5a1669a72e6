millrace_add_library(millrace_report
  SOURCES
    chart.cpp
    curves.cpp
    files.cpp
    html.cpp
    overview.cpp
    report.cpp
    results.cpp
    stages.cpp
    study.cpp
    timeline.cpp
  DEPENDS millrace_fmt nlohmann_json::nlohmann_json)
millrace_unity(millrace_report)
# It runs once, for milliseconds.
target_compile_options(millrace_report PRIVATE -Og)

file(READ report.css style_sheet)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report.css)
configure_file(style_sheet.cpp.in style_sheet.cpp @ONLY)
target_sources(millrace_report PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/style_sheet.cpp")

millrace_add_library(millrace_results
  SOURCES
    metrics.cpp
    run_folder.cpp
    summary.cpp
    terminal.cpp
    report/chart.cpp
    report/curves.cpp
    report/html.cpp
    report/overview.cpp
    report/report.cpp
    report/stages.cpp
    report/study.cpp
    report/timeline.cpp
  DEPENDS millrace_cli millrace_fmt nlohmann_json::nlohmann_json)
millrace_unity(millrace_results)
# None of it is on a hot path, and this compiles much faster.
target_compile_options(millrace_results PRIVATE -Og)

file(READ report/report.css style_sheet)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report/report.css)
configure_file(report/style_sheet.cpp.in style_sheet.cpp @ONLY)
target_sources(millrace_results PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/style_sheet.cpp")

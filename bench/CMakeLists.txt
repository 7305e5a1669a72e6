millrace_add_binary(millrace-bench
  SOURCES busy.cpp machinery.cpp main.cpp plain_loop.cpp planning.cpp scaling.cpp speedup.cpp
  DEPENDS millrace_experiments benchmark::benchmark)
millrace_unity(millrace-bench)

millrace_add_library(millrace_models
  SOURCES densenet.cpp gpt.cpp plain.cpp registry.cpp resnet.cpp timing.cpp
  DEPENDS millrace::torch millrace_fmt)
millrace_unity(millrace_models)

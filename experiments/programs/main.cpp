// Compiled once for each program, which the two macros name. It includes nothing of libtorch.

#include "experiments/programs/program.h"

int main(int argc, char** argv) {
  namespace experiments = millrace::experiments;
  return experiments::run_program(experiments::Program::MILLRACE_PROGRAM, {argv, argv + argc},
                                  experiments::MILLRACE_BODY);
}

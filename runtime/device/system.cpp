#include <millrace/system.h>

#include <torch/version.h>

#include "runtime/device/backend.h"
#include "runtime/device/cpu_quota.h"

namespace millrace {

SystemInfo system_info() {
  SystemInfo info{
      .version = MILLRACE_VERSION, .libtorch = TORCH_VERSION, .cpu_threads = usable_cpu_threads()};
  system_backend().describe(info);
  return info;
}

}  // namespace millrace

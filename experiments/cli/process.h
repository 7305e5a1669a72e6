#pragma once

namespace millrace::experiments {

/// Sets up the allocator, the standard streams and signals. These belong to the whole process, so
/// the programs set them and the library does not. SIGINT, SIGTERM, SIGHUP and SIGUSR1 then exit at
/// once.
void configure_process();

/// Makes the first of those signals only set `stop_signal`, so that the program can save its work.
void defer_signals();

/// The signal that has asked the program to stop, or 0.
int stop_signal();

constexpr int exit_status_for_signal(int signal) { return 128 + signal; }

}  // namespace millrace::experiments

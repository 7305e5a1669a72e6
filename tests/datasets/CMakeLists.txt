millrace_add_tests(datasets_tests
  SOURCES
    cifar10_test.cpp dataset_test.cpp download_test.cpp fixtures.cpp image_folder_test.cpp
    loopback_server.cpp mnist_test.cpp pickle_test.cpp
  DEPENDS millrace_datasets Threads::Threads)
millrace_unity(datasets_tests)

if(MILLRACE_SANITIZE MATCHES "fuzzer-no-link")
  millrace_add_binary(fuzz_readers
    SOURCES fixtures.cpp fuzz_readers.cpp
    DEPENDS millrace_datasets millrace_graph)
  target_link_options(fuzz_readers PRIVATE -fsanitize=fuzzer)
endif()

millrace_add_library(millrace_datasets
  SOURCES
    archive.cpp
    cifar10.cpp
    class_folders.cpp
    download.cpp
    http.cpp
    image_dataset.cpp
    image_file.cpp
    image_folder.cpp
    images.cpp
    jpeg_decoder.cpp
    leptonica_decoder.cpp
    limits.cpp
    mnist.cpp
    pickle.cpp
    png_decoder.cpp
    resize.cpp
    shapes.cpp
    splits.cpp
  DEPENDS
    millrace_util
    curl::headers leptonica::headers JPEG::JPEG LibArchive::LibArchive libmd::libmd PNG::PNG ZLIB::ZLIB
    Threads::Threads ${CMAKE_DL_LIBS})

millrace_unity(millrace_datasets)

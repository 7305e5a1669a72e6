millrace_add_library(millrace_datasets
  SOURCES
    cifar10.cpp
    cifar_batch.cpp
    class_folders.cpp
    dataset.cpp
    download.cpp
    exif.cpp
    gzip_file.cpp
    http.cpp
    idx.cpp
    image_file.cpp
    image_folder.cpp
    jpeg_decoder.cpp
    leptonica_decoder.cpp
    mnist.cpp
    official_files.cpp
    pickle.cpp
    pickled_array.cpp
    png_decoder.cpp
    recognition.cpp
    refusal.cpp
    resize.cpp
    sample_order.cpp
    shapes.cpp
    split_folders.cpp
    split_names.cpp
    tar.cpp
  DEPENDS
    millrace_file millrace_fmt
    curl::headers leptonica::headers JPEG::JPEG LibArchive::LibArchive libmd::libmd PNG::PNG ZLIB::ZLIB
    ${CMAKE_DL_LIBS})

millrace_unity(millrace_datasets)

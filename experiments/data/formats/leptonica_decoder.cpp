#include <millrace/error.h>

#include <dlfcn.h>
#include <fmt/format.h>
#include <leptonica/allheaders.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <regex>
#include <span>
#include <utility>

#include "experiments/data/formats/image_decoder.h"
#include "experiments/data/formats/limits.h"
#include "runtime/util/file.h"

namespace millrace::experiments::formats {
namespace {

/// Loaded at first use, so that the programs start on machines without it. It is never unloaded.
class Leptonica {
  // First, because the members below are initialised from it.
  void* library_ = open_library();

  static void* open_library() {
    const std::filesystem::path ours = std::filesystem::canonical("/proc/self/exe").parent_path() /
                                       "../lib/millrace/libleptonica.so.6";
    for (const char* name : {ours.c_str(), "libleptonica.so.6", "liblept.so.5"}) {
      if (void* library = ::dlopen(name, RTLD_NOW | RTLD_LOCAL)) {
        return library;
      }
    }
    throw InvalidArgument(
        "images other than PNG and JPEG need Leptonica, which is not installed (Debian and Ubuntu: "
        "`sudo apt-get install libleptonica-dev`)");
  }

  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(::dlsym(library_, name));
  }

 public:
  Leptonica() { function<decltype(setMsgSeverity)>("setMsgSeverity")(L_SEVERITY_NONE); }

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name to declare.
#define MILLRACE_LOAD(name) decltype(&::name) name = function<decltype(::name)>(#name)
  MILLRACE_LOAD(pixConvertTo8);
  MILLRACE_LOAD(pixDestroy);
  MILLRACE_LOAD(pixGetColormap);
  MILLRACE_LOAD(pixGetDimensions);
  MILLRACE_LOAD(pixGetPixel);
  MILLRACE_LOAD(pixReadHeaderMem);
  MILLRACE_LOAD(pixReadMem);
  MILLRACE_LOAD(pixRemoveColormap);
#undef MILLRACE_LOAD
};

const Leptonica& leptonica() {
  static const Leptonica library;
  return library;
}

/// Leptonica would multiply a TIFF's colours by their alpha, and turn it wrongly for one of the
/// orientations. This marks it as multiplied and upright already.
void keep_stored_pixels(std::string& tiff) {
  constexpr std::size_t kExtraSamplesTag = 338;
  for (const std::size_t tag : {kOrientationTag, kExtraSamplesTag}) {
    if (const std::optional<std::size_t> place = place_of_tag(tiff, tag)) {
      tiff[*place] = 1;
    }
  }
}

/// Leptonica takes few values for white in a PGM or PPM. This puts 255 or 65535 there, and gives
/// the factor that makes up for it.
double widen_range(std::string& pnm) {
  static const std::regex header(
      R"(^P[2356](?:(?:\s|#[^\n]*\n)+\d+){2}(?:\s|#[^\n]*\n)+([1-9]\d{0,4})\s)");
  const std::string start = pnm.substr(0, 1024);
  std::smatch match;
  if (!std::regex_search(start, match, header)) {
    return 1;
  }
  const double white = std::stoi(match[1]);
  const int full = white > 255 ? 65535 : 255;
  pnm.replace(match.position(1), match.length(1), std::to_string(full));
  return full / white;
}

/// Some versions read its 16 bits in the host's order.
bool swaps_deep_pgm() {
  constexpr std::array<std::uint8_t, 16> kOnePixel{"P5 1 1 65535\n\1\2"};
  PIX* image = leptonica().pixReadMem(kOnePixel.data(), kOnePixel.size());
  std::uint32_t value = 0;
  leptonica().pixGetPixel(image, 0, 0, &value);
  leptonica().pixDestroy(&image);
  return value == 0x0201;
}

class LeptonicaDecoder : public ImageDecoder {
 public:
  explicit LeptonicaDecoder(std::filesystem::path origin) : origin_(std::move(origin)) {}

  /// Decodes the whole image, since only that tells whether a palette has colours.
  ImageShape read_header(std::FILE* /*file*/) override {
    const Leptonica& library = leptonica();
    std::string file = io::read_file(origin_);
    if (file.starts_with("II") || file.starts_with("MM")) {
      set_exif(file);
      keep_stored_pixels(file);
    } else if (file.starts_with('P')) {
      scale_ = widen_range(file);
      swaps_bytes_ = file.starts_with("P5") && swaps_deep_pgm();
    } else {
      set_exif(exif_of_webp(file));
    }
    const auto* const bytes = reinterpret_cast<const std::uint8_t*>(file.data());
    int width = 0;
    int height = 0;
    int bits = 0;
    library.pixReadHeaderMem(bytes, file.size(), nullptr, &width, &height, &stored_bits_, nullptr,
                             nullptr);
    if (std::int64_t{width} * height > kMaxImagePixels) {
      return {1, height, width};  // The caller refuses it.
    }
    replace(library.pixReadMem(bytes, file.size()));
    if (library.pixGetColormap(image_.get()) != nullptr) {
      replace(library.pixRemoveColormap(image_.get(), REMOVE_CMAP_BASED_ON_SRC));
    }
    library.pixGetDimensions(image_.get(), &width, &height, &bits);
    if (bits < 8) {
      replace(library.pixConvertTo8(image_.get(), /*cmapflag=*/0));
    }
    shape_ = {bits > 16 ? 3 : 1, height, width, bits == 16};
    return shape_;
  }

  void read_pixels(std::uint16_t* pixels) override {
    const std::span all(pixels, shape_.values());
    for (int row = 0; row < shape_.height; ++row) {
      for (int column = 0; column < shape_.width; ++column) {
        std::uint32_t value = 0;
        leptonica().pixGetPixel(image_.get(), column, row, &value);
        if (shape_.channels == 1) {
          *pixels++ = value;
          continue;
        }
        for (const unsigned shift : {L_RED_SHIFT, L_GREEN_SHIFT, L_BLUE_SHIFT}) {
          *pixels++ = (value >> shift) & 0xffU;
        }
      }
    }
    // Of colour, Leptonica keeps the high byte alone, as Pillow does.
    constexpr int kFewestLevels = 16;
    if (stored_bits_ > 8 && !shape_.is_deep && std::ranges::max(all) < kFewestLevels) {
      refuse(origin_, "has its colours in the low bits of 16, which would be lost; save it as PNG");
    }
    const double white = shape_.is_deep ? 65535 : 255;
    for (std::uint16_t& value : all) {
      value = swaps_bytes_ && shape_.is_deep ? std::rotl(value, 8) : value;
      value = static_cast<std::uint16_t>(std::min(std::nearbyint(value * scale_), white));
    }
  }

 private:
  struct Destroy {
    void operator()(PIX* image) const { leptonica().pixDestroy(&image); }
  };

  void replace(PIX* image) {
    if (image == nullptr) {
      refuse(origin_,
             "is a cut-off or damaged image, or one of a rare kind; save it again as PNG or JPEG");
    }
    image_.reset(image);
  }

  std::filesystem::path origin_;
  std::unique_ptr<PIX, Destroy> image_;
  ImageShape shape_;
  int stored_bits_ = 0;
  double scale_ = 1;
  bool swaps_bytes_ = false;
};

}  // namespace

std::unique_ptr<ImageDecoder> make_leptonica_decoder(const std::filesystem::path& origin) {
  return std::make_unique<LeptonicaDecoder>(origin);
}

}  // namespace millrace::experiments::formats

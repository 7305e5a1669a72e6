#include <algorithm>
#include <numeric>
#include <thread>

#include "experiments/data/formats/image_dataset.h"
#include "experiments/data/prefetcher.h"

namespace millrace::experiments {

Images Images::select(std::span<const std::int64_t> samples) const {
  if (fetch) {
    return fetch(samples);
  }
  Images chosen{channels, height, width};
  const std::int64_t values = channels * height * width;
  const auto append = [&](const auto& from, auto& to, std::int64_t sample) {
    if (!from.empty()) {
      to.insert(to.end(), from.begin() + (sample * values), from.begin() + ((sample + 1) * values));
    }
  };
  for (const std::int64_t sample : samples) {
    chosen.labels.push_back(labels[sample]);
    append(pixels, chosen.pixels, sample);
    append(deep_pixels, chosen.deep_pixels, sample);
  }
  return chosen;
}

void Images::for_each_block(const std::function<void(const Images&)>& use) const {
  if (!fetch) {
    use(*this);
    return;
  }
  constexpr std::int64_t kBlockValues = 1 << 20;
  const std::int64_t each = std::max<std::int64_t>(kBlockValues / (channels * height * width), 1);
  const std::int64_t blocks = (size() + each - 1) / each;
  const auto fetch_block = [&](std::int64_t block) {
    std::vector<std::int64_t> samples(std::min(each, size() - (block * each)));
    std::iota(samples.begin(), samples.end(), block * each);
    return fetch(samples);
  };
  Prefetcher<Images> ahead(blocks, fetch_block,
                           std::max(static_cast<int>(std::thread::hardware_concurrency()), 1));
  for (std::int64_t block = 0; block < blocks; ++block) {
    use(ahead.next());
  }
}

void Images::keep_within(std::int64_t bytes) {
  if (!fetch) {
    return;
  }
  const std::int64_t first = 0;
  const bool is_deep = size() > 0 && !fetch({&first, 1}).deep_pixels.empty();
  const std::int64_t values = channels * height * width;
  if (size() > bytes / values / (is_deep ? 2 : 1)) {
    return;
  }
  is_deep ? deep_pixels.reserve(size() * values) : pixels.reserve(size() * values);
  for_each_block([&](const Images& block) {
    pixels.insert(pixels.end(), block.pixels.begin(), block.pixels.end());
    deep_pixels.insert(deep_pixels.end(), block.deep_pixels.begin(), block.deep_pixels.end());
  });
  fetch = nullptr;
}

}  // namespace millrace::experiments

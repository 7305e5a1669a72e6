#include "runtime/ranks/line.h"

#include "runtime/device/threads.h"

namespace millrace {

Line::Line(std::unique_ptr<Circle> circle, std::function<void(Letter)> on_letter,
           std::function<void()> on_end)
    : circle_(std::move(circle)) {
  writer_ = start_helper_thread("line out", [this] {
    try {
      while (const std::optional<Letter> letter = outgoing_.pop()) {
        swap_letters({*circle_}, &*letter, /*expects=*/false);
      }
    } catch (...) {
      close();  // The reader reports it, after what it has still to deliver.
    }
  });
  reader_ = start_helper_thread(
      "line in", [this, on_letter = std::move(on_letter), on_end = std::move(on_end)] {
        const auto note_life = [this] { heard_ = true; };
        try {
          while (auto letter = swap_letters({*circle_}, nullptr, /*expects=*/true, note_life)) {
            on_letter(std::move(*letter));
          }
        } catch (...) {
          on_end();
        }
      });
}

Line::~Line() { close(); }

void Line::close() {
  outgoing_.close();
  circle_->close();
}

}  // namespace millrace

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace conclave {

// What one Mixer remembers of one sequence that is being generated.
class MixerState {
 public:
  virtual ~MixerState() = default;

  // Forgets all but the first `length` tokens, which are fewer than it has seen. A state that
  // cannot, such as a recurrent one, returns false.
  [[nodiscard]] virtual bool rewind(int64_t length) = 0;
};

// What a rank's layers remember of the first `length` tokens of a sequence.
struct SequenceState {
  // `kept` is less than `length`. If it returns false, the state is of no more use.
  [[nodiscard]] bool rewind(int64_t kept) {
    length = kept;
    for (const std::unique_ptr<MixerState>& mixer : mixers) {
      if (mixer && !mixer->rewind(kept)) return false;
    }
    return true;
  }

  int64_t length = 0;
  std::vector<std::unique_ptr<MixerState>> mixers;  // by layer; null if this rank has none there
};

}  // namespace conclave

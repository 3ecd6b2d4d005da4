#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace conclave {

// What one Mixer remembers of one sequence that is being generated.
class MixerState {
 public:
  virtual ~MixerState() = default;

  // A state that goes on by itself. The two may share memory until either writes to it.
  [[nodiscard]] virtual std::unique_ptr<MixerState> fork() const = 0;
  // Forgets all but the first `length` tokens, which are fewer than it has seen. A state that
  // cannot, such as a recurrent one, returns false.
  [[nodiscard]] virtual bool rewind(int64_t length) = 0;
};

// What a rank's layers remember of the first `length` tokens of a sequence. The weights must not
// change while it, or any fork of it, is in use.
struct SequenceState {
  [[nodiscard]] SequenceState fork() const {
    SequenceState other{length};
    for (const std::unique_ptr<MixerState>& mixer : mixers)
      other.mixers.push_back(mixer ? mixer->fork() : nullptr);
    return other;
  }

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

// The next tokens of a sequence. After the pass, the caller adds them to its length.
struct SequenceRun {
  SequenceState* sequence;
  std::span<const int32_t> tokens;
};

// The same, as one mixer sees it.
struct MixerRun {
  MixerState* state;
  int64_t position;
  int64_t count;
};

}  // namespace conclave

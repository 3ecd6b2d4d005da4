#include "parallel/estimate/replay.h"

#include <utility>

namespace conclave {

Peaks replay(const ScheduleOptions& options, const std::vector<UnitBytes>& units) {
  const bool defers = options.weight_lag() > 0;
  double activations = 0;
  double gathered = 0;
  double summing = 0;  // the gradients whose sum is in flight
  Peaks peaks;
  for (const Action& action : make_schedule(options)) {
    const auto block = [&] { return units[layer_unit(action.layer)]; };
    const auto unit = [&] { return units[action.layer]; };
    // clang-format off
    switch (action.op) {
      case Op::save_input:           activations += block().input; break;
      case Op::start:                activations += block().saved; break;
      case Op::drop_activations:     activations -= block().saved; break;
      case Op::recompute:            activations += block().saved - block().input; break;
      case Op::finish_backward:      activations += (defers ? block().deferred : 0) - block().saved; break;
      case Op::add_weight_gradients: activations -= block().deferred; break;
      case Op::fetch:                gathered += unit().weights; break;
      case Op::release:              gathered -= unit().weights; break;
      case Op::open_gradients:       gathered += unit().gradients; break;
      case Op::close_gradients:      gathered -= std::exchange(summing, unit().gradients); break;
      case Op::finish_gradients:     gathered -= std::exchange(summing, 0); break;
      default:                       continue;
    }
    // clang-format on
    peaks = {std::max(peaks.activations, activations), std::max(peaks.gathered, gathered)};
  }
  return peaks;
}

// By then the first micro-batch has been to the last stage and back, the weight gradients trail as
// far as they will, and two more have followed.
ScheduleOptions shortened(ScheduleOptions options) {
  const int64_t each = options.interleaves() || options.shares_head() ? 2 : 1;
  const int64_t in_flight = each * (options.stages - options.stage);
  options.micro_batches = std::min(options.micro_batches, in_flight + options.weight_lag() + 2);
  return options;
}

}  // namespace conclave

#include "parallel/state/shard_comparison.h"

#include <ATen/ops/zeros.h>

namespace conclave {
namespace {

constexpr int64_t piece_size = int64_t{1} << 21;

// Elements of a flattened parameter in fp64, with zeros for those that this rank does not own.
Tensor read_piece(const ShardedOptimizer& optimizer, Tensor AdamWShard::* state,
                  const std::string& name, int64_t begin, int64_t end) {
  Tensor piece = at::zeros({end - begin}, at::kDouble);
  for (const ShardedOptimizer::Shard& shard : optimizer.shards()) {
    for (const Segment& segment : shard.segments) {
      const int64_t first = std::max(begin, segment.start);
      const int64_t size = std::min(end, segment.start + segment.size) - first;
      if (size <= 0 || segment.name != name) continue;
      piece.narrow(0, first - begin, size)
          .copy_((shard.state.*state).narrow(0, segment.offset + first - segment.start, size));
    }
  }
  return piece;
}

}  // namespace

std::vector<double> compare_shards(Communicator& world, const Catalogue& catalogue,
                                   Tensor AdamWShard::* state, const ShardedOptimizer& job,
                                   const ShardedOptimizer* reference) {
  const Tensor differences = at::zeros({std::ssize(catalogue)}, at::kDouble);
  auto* difference = pointer<double>(differences);
  for (const ParameterInfo& info : catalogue) {
    double error = 0;
    double size = 0;
    for (int64_t begin = 0; begin < info.size(); begin += piece_size) {
      const int64_t end = std::min(info.size(), begin + piece_size);
      const Tensor actual = read_piece(job, state, info.name, begin, end);
      world.all_reduce(actual)->wait();
      if (!reference) continue;
      const Tensor expected = read_piece(*reference, state, info.name, begin, end);
      error += actual.sub_(expected).square_().sum().item<double>();
      size += expected.square_().sum().item<double>();
    }
    *difference++ = error == 0 ? 0 : std::sqrt(error / size);
  }
  world.all_reduce(differences)->wait();
  return {pointer<double>(differences), difference};
}

}  // namespace conclave

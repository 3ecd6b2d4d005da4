#include "parallel/checkpoint_writer.h"

#include <ATen/ops/empty.h>

#include "core/util/stopwatch.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

struct Contents {
  CheckpointFile file;
  std::vector<const float*> data;
};

std::vector<CheckpointFile> write_files(const Path& draft, std::vector<Contents> files) {
  fs::create_directories(draft);
  std::vector<CheckpointFile> written;
  for (auto& [file, data] : files) {
    if (file.slices.empty()) continue;
    write_checkpoint_file(draft, file, data);
    written.push_back(file);
  }
  return written;
}

void put_in_place(const Path& run, const Manifest& manifest, int64_t keep) {
  const Path checkpoint = checkpoint_folder(run, manifest.progress.step);
  const Path draft = draft_of(checkpoint);
  for (const CheckpointFile& file : manifest.files) {
    if (fs::exists(draft / file.name)) continue;
    fail("rank 0 cannot see ", (draft / file.name).string(),
         ". The run folder (output) must be on a file system that all hosts share");
  }
  write_manifest(draft, manifest);
  sync_folder(draft);
  fs::rename(draft, checkpoint);
  sync_folder(checkpoint.parent_path());

  // Renamed first, so that a half-removed folder is never taken for a checkpoint.
  const std::vector<Path> newest_first = list_checkpoints(run);
  for (int64_t i = keep; i < std::ssize(newest_first); ++i) {
    fs::rename(newest_first[i], draft_of(newest_first[i]));
    fs::remove_all(draft_of(newest_first[i]));
  }
}

}  // namespace

CheckpointWriter::CheckpointWriter(Path run, int64_t keep, Manifest description,
                                   std::shared_ptr<Communicator> world,
                                   std::function<void(const SaveReport&)> on_saved)
    : run_(std::move(run)),
      keep_(keep),
      manifest_(std::move(description)),
      world_(std::move(world)),
      on_saved_(std::move(on_saved)) {}

void CheckpointWriter::reserve(const Trainer& trainer) {
  for (const ShardedOptimizer::Shard& shard : trainer.optimizer().shards()) {
    for (int copy = 0; copy < 3; ++copy) {  // the weights and two moments
      snapshot_.push_back(at::empty(shard.state.master.sizes(), at::kFloat));
    }
  }
  reserving_ = std::async(std::launch::async, [this] {
    for (const Tensor& copy : snapshot_) std::fill_n(pointer<float>(copy), copy.numel(), 0.0F);
  });
}

void CheckpointWriter::save(const Trainer& trainer) {
  finish();
  const Stopwatch pause;
  if (reserving_.valid()) reserving_.get();
  manifest_.progress = trainer.progress();
  manifest_.placement.clear();
  for (const Placement& placement : trainer.model().placements()) {
    manifest_.placement.push_back(placement.owners());
  }
  const auto suffix = concat("-", zero_padded(world_->rank(), 5), ".safetensors");
  Contents weights{.file = {"weights" + suffix, false}};
  Contents moments{.file = {"optimizer" + suffix, true}};
  size_t used = 0;
  for (const ShardedOptimizer::Shard& shard : trainer.optimizer().shards()) {
    const auto add = [&](Contents& contents, const Tensor& state, const std::string& prefix) {
      if (used == snapshot_.size()) snapshot_.push_back(at::empty({0}, at::kFloat));
      snapshot_[used].resize_(state.sizes());  // a shard changes size when experts move
      const float* copy = pointer<float>(snapshot_[used++].copy_(state));
      for (const Segment& segment : shard.segments) {
        contents.file.slices.push_back({prefix + segment.name, segment.start, segment.size});
        contents.data.push_back(copy + segment.offset);
      }
    };
    add(weights, shard.state.master, "");
    add(moments, shard.state.first_moment, first_moment_prefix);
    add(moments, shard.state.second_moment, second_moment_prefix);
  }
  report_ = {checkpoint_folder(run_, trainer.progress().step), pause.seconds(), 0};
  writing_ = std::async(std::launch::async, [this, files = std::vector{weights, moments}] {
    const Stopwatch writing;
    std::vector<CheckpointFile> written = write_files(draft_of(report_.checkpoint), files);
    report_.writing_seconds += writing.seconds();
    return written;
  });
}

void CheckpointWriter::poll() {
  if (publishing_.valid() && publishing_.wait_for(0s) == std::future_status::ready) {
    conclude();
  }
  if (writing_.valid() && written_everywhere()) publish();
}

void CheckpointWriter::finish() {
  // Ranks keep answering each other while they wait, so a slow disk is not taken for a lost rank.
  while (writing_.valid() || on_any_rank(*world_, publishing_.valid())) {
    if (writing_.valid()) writing_.wait_for(100ms);
    if (publishing_.valid()) publishing_.wait_for(100ms);
    poll();
  }
}

void CheckpointWriter::conclude() {
  publishing_.get();
  on_saved_(report_);
}

bool CheckpointWriter::written_everywhere() {
  const bool done = writing_.wait_for(0s) == std::future_status::ready;
  if (done) writing_.get();
  return !on_any_rank(*world_, !done);
}

void CheckpointWriter::publish() {
  const std::vector<std::string> lists =
      gather_texts(*world_, encode_files(std::exchange(writing_, {}).get()));
  if (world_->rank() != 0) return;
  manifest_.files.clear();
  for (const std::string& list : lists) {
    std::ranges::move(decode_files(list), std::back_inserter(manifest_.files));
  }
  publishing_ = std::async(std::launch::async, [this, keep = keeps_all_ ? INT64_MAX : keep_] {
    const Stopwatch writing;
    put_in_place(run_, manifest_, keep);
    report_.writing_seconds += writing.seconds();
  });
}

}  // namespace conclave

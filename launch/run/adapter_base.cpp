#include "launch/run/adapter_base.h"

#include <ATen/ops/scalar_tensor.h>
#include <zlib.h>

#include <iomanip>

#include "core/formats/rounding.h"
#include "core/model/base_format.h"
#include "core/model/lora/adapter_spec.h"
#include "core/util/random.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

// A sum of a term for each piece of each file, so that the ranks can share out the reading.
uint64_t digest_of_files(const Job& job, const std::vector<Path>& files) {
  constexpr int64_t piece = int64_t{16} << 20;
  constexpr int term_bits = 44;  // the sum over all pieces stays within int64
  int64_t sum = 0;
  job.run_with_heartbeat([&] {
    std::string bytes;
    for (int64_t number = 0; const Path& path : files) {
      const InputFile file(path);
      for (int64_t start = 0; start < file.size(); start += piece, ++number) {
        if (number % job.world()->size() != job.world()->rank()) continue;
        bytes.resize(std::min(piece, file.size() - start));
        file.read(start, bytes);
        const uint64_t crc = crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
        sum += static_cast<int64_t>(random_bits(random_bits(0, number), crc) >> (64 - term_bits));
      }
    }
  });
  const Tensor total = at::scalar_tensor(sum, at::kLong);
  job.world()->all_reduce(total)->wait();
  return random_bits(0, total.item<int64_t>());
}

std::string digest_of(const Job& job, const StoredModel& model) {
  if (model.digest.empty()) {
    return concat(std::hex, std::setfill('0'), std::setw(16),
                  digest_of_files(job, model.weight_files));
  }
  const bool holds_adapters = model.config.lora.is_on() || model.is_merged;
  return holds_adapters ? concat(model.base.digest, "+", model.digest) : model.digest;
}

}  // namespace

BaseRecord record_of(const Job& job, const StoredModel& base) {
  const std::string own =
      base.pinned_name.empty() ? std::filesystem::absolute(base.path).string() : base.pinned_name;
  return {broadcast_text(*job.world(), own), digest_of(job, base), base.is_merged};
}

StoredModel with_base(const Job& job, StoredModel model, const std::string& moved,
                      const char* option) {
  if (!model.config.lora.is_on()) return model;
  const std::string location = moved.empty() ? model.base.location : moved;
  const std::string subject =
      concat("the adapter in ", model.path.string(), " needs its base model, ", location);
  const std::string cure = concat(". Restore it, or say where it is with ", option);
  std::optional<StoredModel> base;
  try {
    base = open_without_base(job, location, HubFiles::everything);
  } catch (const AgreedError& error) {
    throw AgreedError(concat(subject, ", which cannot be opened (", error.what(), ")", cure));
  }
  const BaseRecord found = record_of(job, *base);
  if (found.digest != model.base.digest) {
    throw AgreedError(concat(subject, ", which has changed: its digest is ", found.digest,
                             " and not ", model.base.digest, cure));
  }
  job.run_on_all_ranks(
      [&] { check_same_model(model.config, base->config, location, base->origin); });
  model.base.location = found.location;
  const StoredModel whole = with_adapters_merged(with_base(job, *base, "", option));
  model.config.lora.published = whole.config.lora.published;
  model.weights = [adapters = model.weights, frozen = whole.weights,
                   is_unbiased = model.base.is_unbiased](const Config& wanted) {
    Config of_base = wanted;
    if (!is_unbiased) of_base.train.precision = Precision::fp32;  // it is rounded as it is loaded
    return with_adapters(frozen(of_base), adapters(wanted));
  };
  return model;
}

StoredModel open_base(const Job& job, const BaseRecord& base, const std::string& need) try {
  StoredModel model = with_adapters_merged(open_model(job, base.location));
  if (record_of(job, model).digest != base.digest) throw AgreedError("it has changed");
  return model;
} catch (const AgreedError& error) {
  throw AgreedError(
      concat(need, base.location, ", which cannot be used (", error.what(), "). Restore it"));
}

void protect_base(const BaseRecord& base, const std::string& run) try {
  if (!std::filesystem::exists(Path(base.location) / "manifest.json")) return;
  const Path file = Path(base.location) / adapters_file;
  const std::string line = std::filesystem::absolute(run).string() + "\n";
  const std::string listed = std::filesystem::exists(file) ? read_file(file, 1 << 24) : "";
  if (("\n" + listed).find("\n" + line) == std::string::npos) write_file(file, listed + line);
} catch (const std::exception& error) {
  log::warn(concat("cannot mark ", base.location, " as an adapter's base (", error.what(),
                   "). If its own run goes on, that may remove it, so keep a copy"));
}

StoredModel with_adapters_merged(StoredModel model) {
  if (!model.config.lora.is_on()) return model;
  Config adapted = model.config;
  adapted.train.precision = Precision::fp32;
  model.config.lora = {};
  model.is_merged = true;
  if (!model.weights) return model;
  model.weights = with_growth(model.config, [adapted, whole = model.weights](const Config& wanted) {
    const std::shared_ptr<const TensorSource> held = as_held(whole(adapted), adapted);
    return rounded_for(wanted, merge_adapters(held, adapted), held);
  });
  return model;
}

}  // namespace conclave

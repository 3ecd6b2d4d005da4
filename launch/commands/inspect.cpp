#include <iomanip>

#include "core/formats/gguf/gguf.h"
#include "core/util/json.h"
#include "launch/commands/commands.h"
#include "launch/config/print.h"
#include "launch/run/published_model.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

Json describe(const StoredModel& stored) {
  const Config& config = stored.config;
  const ModelSpec spec(config);
  const ParameterCounts counts = spec.counts();
  const Json settings = Json::parse(to_json(config));
  // A dense model is run with a router of one row, which its files do not have.
  const int64_t added =
      stored.has_no_router ? std::ssize(spec.moe_layers) * config.model.emb_dim : 0;
  Json result = {{"step", stored.step},
                 {"parameters", counts.total - added},
                 {"active_parameters", counts.active - added},
                 {"model", settings["model"]},
                 {"moe", settings["moe"]},
                 {"tokenizer", config.data.tokenizer},
                 {"integrity", "ok"}};
  if (!config.lora.is_on()) return result;
  result["lora"] = settings["lora"];
  result["lora"].update(
      {{"parameters", counts.adapters},
       {"base", stored.base.location},
       {"base_digest", stored.base.digest},
       {"base_held_as", stored.base.format.empty() ? "bf16" : stored.base.format}});
  return result;
}

Json describe_checkpoint(const Path& folder) {
  try {
    const auto checkpoint = open_checked(*single_rank(), folder, Needed::everything);
    Json result = describe(stored_model(checkpoint, Origin::same_run));
    result["digest"] = checkpoint->manifest().digest();
    return result;
  } catch (const NewerFormat&) {
    throw;
  } catch (const InputError& error) {
    return {{"integrity", "damaged"}, {"fault", error.what()}};
  }
}

// The newest whole checkpoint speaks for the run.
Json describe_run(const Path& run) {
  Json result = {{"integrity", "no whole checkpoint"}};
  Json checkpoints = Json::object();
  for (const Path& folder : list_checkpoints(run)) {
    Json found;
    try {
      found = describe_checkpoint(folder);
    } catch (const StorageError&) {
      if (fs::exists(folder)) throw;
      continue;  // a live run has removed it meanwhile
    }
    checkpoints[folder.filename().string()] = found.value("fault", "ok");
    if (result["integrity"] != "ok" && found["integrity"] == "ok") result = found;
  }
  result["checkpoints"] = checkpoints;
  return result;
}

Json describe_gguf(const Path& path) {
  GgufHeader header = read_gguf_header(path);
  const auto number = [&](const char* key) {
    return header.numbers[header.architecture + "." + key];
  };
  int64_t total = 0;
  int64_t idle = 0;
  for (const StoredTensor& tensor : header.tensors) {
    total += tensor.size();
    if (tensor.name.find("_exps.") == std::string::npos || tensor.shape.empty() ||
        tensor.size() == 0)
      continue;
    idle += tensor.size() / tensor.shape[0] *
            std::max<int64_t>(0, tensor.shape[0] - number("expert_used_count"));
  }
  return {{"step", header.numbers["conclave.step"]},
          {"parameters", total},
          {"active_parameters", total - idle},
          {"model",
           {{"vocab_size", number("vocab_size")},
            {"context_length", number("context_length")},
            {"emb_dim", number("embedding_length")},
            {"num_layers", number("block_count")},
            {"num_heads", number("attention.head_count")},
            {"num_kv_heads", number("attention.head_count_kv")},
            {"head_dim", number("attention.key_length")}}},
          {"moe",
           {{"num_experts", std::max<int64_t>(1, number("expert_count"))},
            {"top_k", std::max<int64_t>(1, number("expert_used_count"))},
            {"expert_dim", number(number("expert_count") > 0 ? "expert_feed_forward_length"
                                                             : "feed_forward_length")}}},
          {"integrity", "ok"}};
}

std::string as_text(const Json& fields, const std::string& indent) {
  std::string text;
  for (const auto& [key, value] : fields.items()) {
    if (value.is_object()) {
      text += concat(indent, key, "\n", as_text(value, indent + "  "));
      continue;
    }
    text += concat(std::left, std::setw(20), indent + key + " ",
                   value.is_string()           ? value.get<std::string>()
                   : value.is_number_integer() ? with_commas(value)
                                               : to_line(value),
                   "\n");
  }
  return text;
}

}  // namespace

bool inspect(Job& job, const std::string& path, bool json) {
  const Path given = path;
  Json result = {{"path", path}, {"kind", "hugging_face"}};
  if (on_any_rank(*job.world(), holds_published_model(given) || is_on_hub(given))) {
    const StoredModel stored = open_model(job, given);
    if (stored.is_merged) result.update({{"kind", "peft"}, {"base", stored.base.location}});
    result.update(describe(stored));
  } else {
    job.run_with_heartbeat([&] {
      if (fs::is_regular_file(given)) {
        if (holds_rows(given, DocumentFormat::by_name))
          reject(path, ": this is data. Add --model MODEL to see its rows as that model will");
        result["kind"] = "gguf";
        result.update(describe_gguf(given));
      } else if (fs::exists(given / "run.json") || fs::exists(given / "checkpoints")) {
        result["kind"] = "run";
        result.update(describe_run(given));
      } else if (fs::exists(given / "manifest.json") ||
                 fs::exists(given / "weights-00000.safetensors")) {
        result["kind"] = "checkpoint";
        result.update(describe_checkpoint(given));
      } else {
        reject(path, fs::exists(given) ? ": this is not a run, a checkpoint or an export"
                                       : ": no such file or folder");
      }
    });
  }
  job.print(json ? to_line(result) + "\n" : as_text(result, ""));
  return result["integrity"] == "ok";
}

}  // namespace conclave

#include "core/formats/hugging_face/import.h"

#include <set>

#include "core/formats/export.h"
#include "core/util/json.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Files = std::map<std::string, std::shared_ptr<const SafetensorsFile>>;  // by tensor

// config.json, with transformers' defaults for what it leaves out.
class Description {
 public:
  Description(const json& fields, std::string source)
      : fields_(fields), source_(std::move(source)) {
    if (type_ != "qwen3_moe" && type_ != "qwen3" && type_ != "conclave") {
      reject(source_, ": model_type is \"", type_, "\"; Conclave reads qwen3_moe and qwen3");
    }
    if (own_field("export_version") > export_version) {
      reject(source_, ": this export has a later format version; use a newer Conclave");
    }
    require("attention_bias", false);
    require("attention_dropout", 0);
    require("use_sliding_window", false);
    require("quantization_config", nullptr);
    require("decoder_sparse_step", 1);
    require("mlp_only_layers", json::array());
    require("partial_rotary_factor", 1);
    if (!is_ours()) require("hidden_act", "silu");
    for (const json& kind : get("layer_types")) {
      if (kind != "full_attention") unsupported("layer_types", kind);
    }
    for (const char* key : {"rope_parameters", "rope_scaling"}) {
      const json rope = get(key, json::object());
      if (rope.value("rope_type", rope.value("type", "default")) != "default" ||
          rope.value("partial_rotary_factor", 1.0) != 1) {
        unsupported(key, rope);
      }
    }
  }

  [[nodiscard]] bool is_dense() const { return type_ == "qwen3"; }
  [[nodiscard]] bool is_ours() const { return type_ == "conclave"; }

  [[nodiscard]] int64_t own_field(const char* key) const {
    return whole_number(get("conclave", json::object()).value(key, json(0U)));
  }

  [[nodiscard]] ModelConfig model() const {
    const int64_t dim = size("hidden_size", 1 << 16);
    const int64_t heads = size("num_attention_heads", 1 << 10);
    return {.vocab_size = size("vocab_size", 1 << 24),
            .context_length = std::min<int64_t>(size("max_position_embeddings", 1 << 30), 1 << 20),
            .emb_dim = dim,
            .num_layers = size("num_hidden_layers", 1 << 10),
            .num_heads = heads,
            .num_kv_heads = size("num_key_value_heads", 1 << 10, heads),
            .head_dim = size("head_dim", 1 << 12, is_dense() ? 128 : dim / heads),
            .dropout = 0,
            .qkv_bias = is_ours() && fields_.at("qkv_bias"),
            .positions = is_ours() && fields_.at("positions") == "learned" ? Positions::learned
                                                                           : Positions::rope,
            .rope_theta = rope_theta(),
            .qk_norm = !is_ours() || fields_.at("qk_norm"),
            .norm_eps = get("rms_norm_eps", 1e-6),
            .tie_embeddings = get("tie_word_embeddings", false)};
  }

  [[nodiscard]] MoeConfig moe() const {
    if (is_dense())
      return {1, 1, false, size("intermediate_size", 1 << 18), Activation::swiglu, true};
    const json activation = get("hidden_act", "silu");
    if (activation != "gelu" && activation != "relu") require("hidden_act", "silu");
    MoeConfig moe{
        .num_experts = size(
            fields_.contains("num_local_experts") ? "num_local_experts" : "num_experts", 1 << 14),
        .top_k = size("num_experts_per_tok", 1 << 14),
        .use_noisy_top_k = false,
        .expert_dim = size("moe_intermediate_size", 1 << 18),
        .activation = activation == "silu"   ? Activation::swiglu
                      : activation == "gelu" ? Activation::gelu
                                             : Activation::relu,
        .normalize_top_k = get("norm_topk_prob", false)};
    if (!is_ours()) return moe;
    if (fields_.at("scoring") != "sigmoid") require("scoring", "softmax");
    moe.scoring = fields_["scoring"] == "sigmoid" ? Scoring::sigmoid : Scoring::softmax;
    moe.selection_bias = fields_.at("selection_bias");
    moe.num_groups = size("num_groups", 1 << 14);
    moe.top_groups = size("top_groups", 1 << 14);
    if (fields_.at("shared_experts") != 0) moe.shared_experts = size("shared_experts", 1 << 8);
    return moe;
  }

 private:
  // As in transformers, rope_scaling stands in for all of rope_parameters.
  [[nodiscard]] double rope_theta() const {
    const json rope =
        get(get("rope_scaling").empty() ? "rope_parameters" : "rope_scaling", json::object());
    return rope.value("rope_theta", get("rope_theta", 1e4));
  }

  [[nodiscard]] json get(const char* key, const json& otherwise = {}) const {
    const json value = fields_.value(key, json());
    return value.is_null() ? otherwise : value;
  }

  [[nodiscard]] int64_t size(const char* key, int64_t most, const json& otherwise = {}) const {
    const json value = get(key, otherwise);
    if (!value.is_number_integer() || value < 1 || value > most) {
      reject(source_, ": ", key, " must be a whole number from 1 to ", most, ", but it is ", value);
    }
    return value;
  }

  void require(const char* key, const json& only) const {
    if (get(key, only) != only) unsupported(key, fields_[key]);
  }

  [[noreturn]] void unsupported(const char* key, const json& value) const {
    reject(source_, ": ", key, " is ", value.dump().substr(0, 200),
           ", which Conclave does not implement");
  }

  const json& fields_;
  std::string source_;
  std::string type_ = fields_.value("model_type", "");
};

Files open_files(const Path& folder) {
  const Path index = folder / "model.safetensors.index.json";
  std::set<std::string> names{"model.safetensors"};
  if (!fs::exists(folder / *names.begin())) {
    if (!fs::exists(index)) {
      reject(folder.string(), ": found neither model.safetensors nor ", index.filename().string(),
             "; Conclave reads weights only in safetensors");
    }
    names = with_json_file(index, [](const json& fields) {
      std::set<std::string> listed;
      for (const json& name : fields.at("weight_map"))
        listed.insert(Path(name.get<std::string>()).filename());
      return listed;
    });
  }
  Files files;
  for (const std::string& name : names) {
    const auto file = std::make_shared<const SafetensorsFile>(folder / name);
    for (const auto& [tensor, entry] : file->entries()) {
      if (!files.emplace(tensor, file).second)
        reject(folder.string(), ": ", tensor, " is in two files");
    }
  }
  return files;
}

// Some tied models, Qwen3's small ones among them, store the embedding a second time as the head.
void drop_copy_of_embedding(Files& files) {
  const std::string embedding = "model.embed_tokens.weight";
  const std::string head = "lm_head.weight";
  if (!files.contains(head) || !files.contains(embedding)) return;
  const StoredTensor& stored = files[head]->entries().at(head).tensor;
  bool same = stored.shape == files[embedding]->entries().at(embedding).tensor.shape;
  for (int64_t start = 0; same && start < stored.size(); start += 1 << 20) {
    std::vector<float> first(std::min<int64_t>(1 << 20, stored.size() - start));
    std::vector<float> second(first.size());
    files[head]->read(head, start, first);
    files[embedding]->read(embedding, start, second);
    same = first == second;
  }
  if (!same) {
    reject(files[head]->path().string(), ": tie_word_embeddings is true, but ", head,
           " differs from ", embedding);
  }
  files.erase(head);
}

class ImportedWeights final : public TensorSource {
 public:
  ImportedWeights(HuggingFaceModel::Pieces pieces, bool is_dense,
                  std::shared_ptr<const TensorSource> fresh)
      : pieces_(std::move(pieces)), is_dense_(is_dense), fresh_(std::move(fresh)) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    const auto found = pieces_.find(name);
    const int64_t stored =
        found == pieces_.end() ? 0 : found->second.back().start + found->second.back().size;
    const bool repeats = is_dense_ && name.find(".experts.") != std::string::npos;
    while (!out.empty() && (repeats || start < stored)) {
      const int64_t at = start % stored;
      const auto& piece =
          *--std::ranges::upper_bound(found->second, at, {}, &HuggingFaceModel::Piece::start);
      const int64_t count = std::min(std::ssize(out), piece.start + piece.size - at);
      piece.file->read(piece.tensor, at - piece.start, out.first(count));
      start += count;
      out = out.subspan(count);
    }
    if (!out.empty()) fresh_->read(name, start, out);
  }

 private:
  HuggingFaceModel::Pieces pieces_;
  bool is_dense_;
  std::shared_ptr<const TensorSource> fresh_;
};

}  // namespace

HuggingFaceModel::HuggingFaceModel(const Path& folder) {
  with_json_file(folder / "config.json", [&](const json& fields) {
    const Description description(fields, folder / "config.json");
    model_ = description.model();
    moe_ = description.moe();
    is_dense_ = description.is_dense();
    step_ = description.own_field("step");
  });
  Files files = open_files(folder);
  if (model_.tie_embeddings) drop_copy_of_embedding(files);
  Naming naming = is_dense_ ? Naming::dense : Naming::hugging_face;
  if (!is_dense_ && files.contains("model.layers.0.mlp.experts.gate_up_proj") &&
      moe_.activation == Activation::swiglu) {
    naming = Naming::fused;
  } else if (model_.num_layers * moe_.num_experts > std::ssize(files) + 10'000) {
    reject(folder.string(), ": config.json describes far more experts than the files hold");
  }
  for (const auto& [wanted, runs, needs_fp32] : list_foreign_tensors(model_, moe_, naming)) {
    const auto file = files.extract(wanted.name);
    if (!file) reject(folder.string(), ": the tensor ", wanted.name, " is missing");
    const StoredTensor& stored = file.mapped()->entries().at(wanted.name).tensor;
    if (stored.shape != wanted.shape) {
      reject(file.mapped()->path().string(), ": ", wanted.name, " has shape ", json(stored.shape),
             ", but config.json implies ", json(wanted.shape));
    }
    pieces_[runs[0].parameter].push_back({runs[0].start, runs[0].size, file.mapped(), wanted.name});
  }
  if (!files.empty()) {
    reject(files.begin()->second->path().string(), ": the tensor ", files.begin()->first,
           " has no place in this model");
  }
}

bool HuggingFaceModel::is_fp32() const {
  const Piece& piece = pieces_.at("token_embedding")[0];
  return piece.file->entries().at(piece.tensor).tensor.type == ElementType::fp32;
}

std::shared_ptr<const TensorSource> HuggingFaceModel::weights(
    std::shared_ptr<const TensorSource> fresh) const {
  return std::make_shared<ImportedWeights>(pieces_, is_dense_, std::move(fresh));
}

}  // namespace conclave

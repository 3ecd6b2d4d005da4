#include "core/formats/hugging_face/import.h"

#include <set>

#include "core/formats/export.h"
#include "core/util/json.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Files = std::map<std::string, std::shared_ptr<const SafetensorsFile>>;  // by tensor

// A field that our exports add to config.json, or zero.
int64_t own_field(const ConfigFile& file, const char* key) {
  return whole_number(file.get("conclave", json::object()).value(key, json(0U)));
}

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

// The family's forms differ in how they store the experts, so the first such tensor tells which.
const TensorNames& form_of(const Files& files, const Family& family, const ModelSpec& spec) {
  const int64_t layer = spec.moe_layers.at(0);
  const std::string first_experts =
      std::ranges::find(spec.parameters, ParameterKind::expert, &ParameterInfo::kind)->name;
  for (const TensorNames& form : family.hugging_face) {
    for (const TensorName& row : form.rows) {
      const bool is_present = files.contains(fill_in(row.foreign, layer, 0));
      if (is_present && fill_in(row.parameter, layer, 0) == first_experts) return form;
    }
  }
  return family.hugging_face[0];
}

bool has_tensor_per_expert(const TensorNames& form) {
  return std::ranges::any_of(form.rows, [](const TensorName& row) {
    return fill_in(row.foreign, 0, 0) != fill_in(row.foreign, 0, 1);
  });
}

class ImportedWeights final : public TensorSource {
 public:
  ImportedWeights(HuggingFaceModel::Pieces pieces, std::shared_ptr<const TensorSource> fresh)
      : pieces_(std::move(pieces)), fresh_(std::move(fresh)) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    const auto found = pieces_.find(name);
    const int64_t stored =
        found == pieces_.end() ? 0 : found->second.back().start + found->second.back().size;
    const bool repeats = stored > 0 && found->second[0].repeats;
    while (!out.empty() && (repeats || start < stored)) {
      const int64_t at = start % stored;
      const auto& piece =
          *--std::ranges::upper_bound(found->second, at, {}, &HuggingFaceModel::Piece::start);
      const int64_t count = std::min(std::ssize(out), piece.start + piece.size - at);
      piece.file->read(piece.tensor, piece.offset + at - piece.start, out.first(count));
      start += count;
      out = out.subspan(count);
    }
    if (!out.empty()) fresh_->read(name, start, out);
  }

 private:
  HuggingFaceModel::Pieces pieces_;
  std::shared_ptr<const TensorSource> fresh_;
};

}  // namespace

HuggingFaceModel::HuggingFaceModel(const Path& folder) {
  const Family* family = nullptr;
  with_json_file(folder / "config.json", [&](const json& fields) {
    const ConfigFile file(fields, folder / "config.json");
    family = &family_of(file);
    if (own_field(file, "export_version") > export_version) {
      reject(file.source(), ": this export has a later format version; use a newer Conclave");
    }
    config_ = family->read_config(file);
    step_ = own_field(file, "step");
  });
  Files files = open_files(folder);
  if (config_.model.tie_embeddings) drop_copy_of_embedding(files);
  const ModelSpec spec(config_);
  const TensorNames& form = form_of(files, *family, spec);
  is_dense_ = form.is_dense;
  // Listing millions of tensors, only to find the first one missing, would take too long.
  if (has_tensor_per_expert(form) &&
      std::ssize(spec.moe_layers) * config_.moe.num_experts > std::ssize(files) + 10'000) {
    reject(folder.string(), ": config.json describes far more experts than the files hold");
  }
  for (const auto& [wanted, parameter, runs] : list_foreign_tensors(spec, form)) {
    const auto file = files.extract(wanted.name);
    if (!file) reject(folder.string(), ": the tensor ", wanted.name, " is missing");
    const StoredTensor& stored = file.mapped()->entries().at(wanted.name).tensor;
    if (stored.shape != wanted.shape) {
      reject(file.mapped()->path().string(), ": ", wanted.name, " has shape ", json(stored.shape),
             ", but config.json implies ", json(wanted.shape));
    }
    const bool repeats = is_dense_ && parameter->kind == ParameterKind::expert;
    for (int64_t offset = 0; const auto& [start, size] : runs) {
      pieces_[parameter->name].push_back(
          {start, size, file.mapped(), wanted.name, offset, repeats});
      offset += size;
    }
  }
  for (auto& [name, pieces] : pieces_) std::ranges::sort(pieces, {}, &Piece::start);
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
  return std::make_shared<ImportedWeights>(pieces_, std::move(fresh));
}

}  // namespace conclave

#include "core/formats/peft/read.h"

#include <cmath>
#include <numeric>

#include "core/formats/peft/sites.h"
#include "core/util/portable.h"

namespace conclave {
namespace {

using Change = PeftAdapter::Change;
using ChangesByName = std::map<std::string, PeftAdapter::Changes>;

// The tensors that an adapter has for one module.
struct AdaptedModule {
  const StoredTensor* whole = nullptr;  // it replaces the base's
  const StoredTensor* a = nullptr;
  const StoredTensor* b = nullptr;
  const StoredTensor* magnitudes = nullptr;  // DoRA's
  const StoredTensor* rows = nullptr;        // of some tokens
};

// The up projection's wrapper keeps its ".base_layer", which tells it from the down projection's.
std::map<std::string, AdaptedModule> group_by_module(const SafetensorsFile& file) {
  using Role = const StoredTensor* AdaptedModule::*;
  const std::vector<std::pair<std::string_view, Role>> endings{
      {".lora_A.weight", &AdaptedModule::a},
      {".lora_B.weight", &AdaptedModule::b},
      {".lora_embedding_A", &AdaptedModule::a},
      {".lora_embedding_B", &AdaptedModule::b},
      {".lora_magnitude_vector", &AdaptedModule::magnitudes},
      {".lora_magnitude_vector.weight", &AdaptedModule::magnitudes},
      {".token_adapter.trainable_tokens_delta", &AdaptedModule::rows},
      {".weight", &AdaptedModule::whole},
      {"", &AdaptedModule::whole}};
  std::map<std::string, AdaptedModule> modules;
  for (const auto& [stored, entry] : file.entries()) {
    const auto& [ending, role] = *std::ranges::find_if(
        endings, [&name = stored](const auto& known) { return name.ends_with(known.first); });
    std::string name = stored.substr(0, stored.size() - ending.size());
    const auto drop = [&](std::string_view part) {
      if (const size_t at = name.find(part); at != std::string::npos) name.erase(at, part.size());
    };
    drop("base_model.model.");
    drop(".token_adapter");
    if (role == &AdaptedModule::whole) drop(".base_layer");
    modules[name].*role = &entry.tensor;
  }
  return modules;
}

// A factor of one matrix, as [extent, rank], within a tensor that may hold those of all experts.
struct Factor {
  const StoredTensor* tensor;
  int64_t extent;
  int64_t first;
  int64_t stride;
  int64_t rank_stride;
};

int64_t size_of(const AdapterSite& site) {
  int64_t size = 0;
  for (const ParameterRun& run : site.runs) size += run.size;
  return size;
}

// `apply` takes offsets within the runs, end to end.
void add_by_run(const std::vector<ParameterRun>& runs, std::vector<Change>& changes,
                const decltype(Change::apply)& apply) {
  for (int64_t before = 0; const ParameterRun& run : runs) {
    changes.push_back(
        {run, [=](int64_t offset, std::span<float> rows) { apply(before + offset, rows); }});
    before += run.size;
  }
}

// Lists the changes, which keep it alive.
class ChangeLister : public std::enable_shared_from_this<ChangeLister> {
 public:
  ChangeLister(const Path& file, PeftSettings settings)
      : file_(file), settings_(std::move(settings)) {}

  [[nodiscard]] const SafetensorsFile& file() const { return file_; }

  // Some versions of PEFT and transformers put a stack's A and B in each other's place. One that is
  // not square shows it.
  void note_order(const std::string& wrapper, const AdaptedModule& module,
                  const AdapterSites& sites) {
    const AdapterSite* site = sites.find(name_of(wrapper, module, sites));
    if (!site || site->matrices == 1 || !module.a || module.a->shape.size() != 2) return;
    const std::vector<int64_t>& shape = site->parameter->shape;
    if (shape[1] != shape[2]) swaps_stacks_ = module.a->shape[1] == shape[1];
  }

  void add(const std::string& wrapper, const AdaptedModule& module, const AdapterSites& sites,
           ChangesByName& all) {
    const std::string name = name_of(wrapper, module, sites);
    const AdapterSite* site = sites.find(name);
    const bool is_matrix = site && site->parameter->shape.size() >= 2 && !name.ends_with("bias");
    if (!site || (module.whole && site->reordering.size() > 0) ||
        (!is_matrix && (module.a || module.rows))) {
      reject(file_.path().string(), ": the adapter's ", name, " has no place in its base model");
    }
    PeftAdapter::Changes& changes = all[site->parameter->name];
    changes.width = site->parameter->shape.back();
    if (module.whole) add_whole(*module.whole, *site, changes.in_order);
    if (module.rows) add_rows(*module.rows, *site, changes.in_order);
    if (module.a || module.b || module.magnitudes)
      add_factors(name, module, *site, changes.in_order);
  }

 private:
  void expect(bool fits, const StoredTensor& tensor) const {
    if (fits) return;
    reject(file_.path().string(), ": ", tensor.name, " has shape ", Json(tensor.shape),
           ", which does not fit the base model");
  }

  // PEFT names the wrapper of a stack after the experts alone, so the factors' sizes must tell
  // which. Without a gate they are alike, but the up projection is wrapped first.
  [[nodiscard]] std::string name_of(std::string wrapper, const AdaptedModule& module,
                                    const AdapterSites& sites) const {
    const bool is_inner = wrapper.ends_with(".experts.base_layer");
    if (is_inner) wrapper.resize(wrapper.rfind('.'));
    if (wrapper.ends_with(".experts") && sites.find(wrapper + ".up_proj"))
      return wrapper +
             (is_inner || !settings_.targets(wrapper + ".down_proj") ? ".up_proj" : ".down_proj");
    const AdapterSite* up = sites.find(wrapper + ".gate_up_proj");
    if (!up || !module.a || !module.b || module.a->shape.size() != 2 || module.b->shape.size() != 2)
      return wrapper;
    const std::vector<int64_t>& shape = up->parameter->shape;
    return wrapper + (module.a->shape[1] + module.b->shape[0] == shape[1] + shape[2]
                          ? ".gate_up_proj"
                          : ".down_proj");
  }

  void add_whole(const StoredTensor& tensor, const AdapterSite& site,
                 std::vector<Change>& changes) {
    expect(tensor.size() == size_of(site) &&
               (tensor.shape.size() < 2 || tensor.shape.back() == site.parameter->shape.back()),
           tensor);
    add_by_run(site.runs, changes,
               [self = shared_from_this(), &tensor](int64_t offset, std::span<float> rows) {
                 self->file_.read(tensor.name, offset, rows);
               });
  }

  void add_rows(const StoredTensor& tensor, const AdapterSite& site, std::vector<Change>& changes) {
    const std::vector<int64_t> tokens =
        settings_.tokens_of(tensor.name.substr(0, tensor.name.find(".token_adapter")));
    const int64_t width = site.parameter->shape.back();
    expect(tensor.shape == std::vector{std::ssize(tokens), width}, tensor);
    for (int64_t i = 0; i < std::ssize(tokens); ++i) {
      changes.push_back({{tokens[i] * width, width},
                         [=, self = shared_from_this(), &tensor](int64_t, std::span<float> row) {
                           self->file_.read(tensor.name, i * width, row);
                         }});
    }
  }

  void add_factors(const std::string& name, const AdaptedModule& module, const AdapterSite& site,
                   std::vector<Change>& changes) {
    if (!module.a || !module.b)
      reject(file_.path().string(), ": ", name, " lacks its lora_A or its lora_B");
    const StoredTensor& a = *module.a;
    const StoredTensor& b = *module.b;
    const int64_t count = site.matrices;
    expect(a.shape.size() == 2 && a.shape[0] > 0 && a.shape[0] % count == 0, a);
    expect(b.shape.size() == 2 && b.shape[1] == a.shape[0], b);
    const int64_t rank = a.shape[0] / count;
    const int64_t width = site.parameter->shape.back();
    const int64_t height = size_of(site) / count / width;
    const bool is_embedding = a.name.ends_with("embedding_A");
    const bool swaps =
        is_embedding || (count > 1 && swaps_stacks_.value_or(settings_.swaps_factors &&
                                                             !site.reordering.transposes));
    expect(a.shape[1] == (swaps ? height : width), a);
    expect(b.shape[0] == (swaps ? width : height), b);
    if (module.magnitudes && is_embedding) {
      reject(file_.path().string(),
             ": Conclave does not implement use_dora on the embeddings. Merge the adapter in PEFT, "
             "and give that folder");
    }
    if (module.magnitudes)
      expect(module.magnitudes->size() == height && count == 1, *module.magnitudes);
    const auto scale = static_cast<float>(settings_.scale_of(name, rank));
    for (int64_t i = 0; i < count; ++i) {
      Factor in{&a, a.shape[1], i * rank * a.shape[1], 1, a.shape[1]};
      Factor out{&b, b.shape[0], i, b.shape[1], count};
      if (swaps) std::swap(in, out);
      const Product product{out, in, rank, scale, site.reordering.pairs, module.magnitudes};
      const ParameterRun in_stack{i * height * width, height * width};
      add_by_run(count > 1 ? std::vector{in_stack} : site.runs, changes,
                 [product, self = shared_from_this()](int64_t offset, std::span<float> rows) {
                   self->apply(product, offset, rows);
                 });
    }
  }

  struct Product {
    Factor out;
    Factor in;
    int64_t rank;
    float scale;
    bool pairs;  // as in Reordering
    const StoredTensor* magnitudes;
  };

  struct Kept {
    const StoredTensor* tensor = nullptr;
    std::vector<float> values;
  };

  const float* values_of(const Factor& factor, Kept& kept) const {
    if (kept.tensor != factor.tensor) {
      kept.values.resize(factor.tensor->size());
      file_.read(factor.tensor->name, 0, kept.values);
      kept.tensor = factor.tensor;
    }
    return kept.values.data() + factor.first;
  }

  void apply(const Product& product, int64_t offset, std::span<float> rows) {
    const auto& [out, in, rank, scale, pairs, magnitudes] = product;
    const int64_t width = in.extent;
    const float* left = values_of(out, kept_out_);
    const float* stored = values_of(in, kept_in_);
    std::vector<float> right(rank * width);
    for (int64_t i = 0; i < rank * width; ++i)
      right[i] = stored[i / width * in.rank_stride + i % width * in.stride];
    for (int64_t ours = offset / width; !rows.empty(); ++ours, rows = rows.subspan(width)) {
      const int64_t half = out.extent / 2;
      const int64_t row = pairs ? ours % half * 2 + ours / half : ours;
      const std::span<float> values = rows.first(width);
      for (int64_t j = 0; j < rank; ++j) {
        const float factor = scale * left[row * out.stride + j * out.rank_stride];
        for (int64_t i = 0; i < width; ++i) values[i] += factor * right[j * width + i];
      }
      if (!magnitudes) continue;
      float magnitude = 0;
      file_.read(magnitudes->name, row, std::span(&magnitude, 1));
      const double norm =
          std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
      for (float& value : values) value *= static_cast<float>(magnitude / norm);
    }
  }

  SafetensorsFile file_;
  PeftSettings settings_;
  std::optional<bool> swaps_stacks_;
  Kept kept_out_;  // the last tensors that were read, which the next rows or expert will need
  Kept kept_in_;
};

class ChangedWeights final : public TensorSource {
 public:
  ChangedWeights(std::shared_ptr<const TensorSource> base, ChangesByName changes, bool unties)
      : base_(std::move(base)), changes_(std::move(changes)), unties_(unties) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    const std::string in_base = unties_ && name == "head" ? "token_embedding" : name;
    const auto found = changes_.find(name);
    if (found == changes_.end()) return base_->read(in_base, start, out);
    // A vector may be longer here than in the files, by what only training uses.
    const int64_t width = name.ends_with("bias") ? 1 : found->second.width;
    const int64_t first = start / width * width;
    std::vector<float> rows(round_up(start + std::ssize(out), width) - first);
    base_->read(in_base, first, rows);
    for (const auto& [run, apply] : found->second.in_order) {
      const int64_t begin = std::max(first, run.start);
      const int64_t end = std::min(first + std::ssize(rows), run.start + run.size);
      if (begin < end)
        apply(begin - run.start, std::span(rows).subspan(begin - first, end - begin));
    }
    std::ranges::copy(std::span(rows).subspan(start - first, out.size()), out.begin());
  }

 private:
  std::shared_ptr<const TensorSource> base_;
  ChangesByName changes_;
  bool unties_;
};

}  // namespace

PeftAdapter::PeftAdapter(const Path& folder, const PeftSettings& settings, const Config& base,
                         const Family& family)
    : config_(base) {
  const Path file = folder / adapter_weights_file;
  if (!std::filesystem::exists(file)) {
    reject(folder.string(), ": found no ", adapter_weights_file,
           ". Conclave reads weights only in ",
           "safetensors: load the adapter in PEFT, and call save_pretrained");
  }
  const auto lister = std::make_shared<ChangeLister>(file, settings);
  std::map<std::string, AdaptedModule> modules = group_by_module(lister->file());
  if (modules.empty()) reject(file.string(), ": this adapter has no tensors");

  ModelConfig& model = config_.model;
  bool parts_them = settings.copies_embeddings;
  std::string embeddings_name;
  std::string head_name = "lm_head";
  for (const auto& [name, module] : modules) {
    if (usual_name(name) == "model.embed_tokens.") embeddings_name = name;
    if (usual_name(name) == "lm_head.") head_name = name;
  }
  for (const std::string& name : {embeddings_name, head_name}) {
    if (!modules.contains(name)) continue;
    const AdaptedModule& module = modules[name];
    if (module.whole && !module.whole->shape.empty()) model.vocab_size = module.whole->shape[0];
    for (const int64_t token : settings.tokens_of(name))
      model.vocab_size = std::max(model.vocab_size, token + 1);
    parts_them = parts_them || module.a;
  }
  if (model.vocab_size < 1 || model.vocab_size > 1 << 24)
    reject(file.string(), ": this adapter implies a vocabulary of ", model.vocab_size);
  unties_ = model.tie_embeddings && parts_them && !settings.keeps_tying;
  if (unties_) model.tie_embeddings = false;
  // PEFT still shares the tokens' rows with a head that is not a copy.
  if (const auto embeddings = modules.find(embeddings_name);
      unties_ && embeddings != modules.end() && !settings.copies_embeddings) {
    if (embeddings->second.rows) modules[head_name].rows = embeddings->second.rows;
  }
  if (model.tie_embeddings) modules.erase(head_name);

  const ModelSpec spec(config_);
  const AdapterSites sites(spec, family);
  for (const auto& [name, module] : modules) lister->note_order(name, module, sites);
  for (const auto& [name, module] : modules) lister->add(name, module, sites, changes_);
}

std::shared_ptr<const TensorSource> PeftAdapter::merge(
    std::shared_ptr<const TensorSource> base) const {
  return std::make_shared<ChangedWeights>(std::move(base), changes_, unties_);
}

}  // namespace conclave

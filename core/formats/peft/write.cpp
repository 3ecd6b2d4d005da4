// A LoRA adapter as PEFT stores it. A matrix that is a module in transformers has an A and a B. One
// that is a parameter of all experts has A as [E · rank, in], and B as [out, rank · E].

#include "core/formats/peft/write.h"

#include <set>

#include "core/formats/peft/sites.h"
#include "core/formats/rounding.h"
#include "core/model/lora/adapter_spec.h"

namespace conclave {
namespace {

struct AdapterTensor {
  StoredTensor stored;
  std::function<std::vector<float>()> read;
};

// "a.b" of "a.b.c", and "c".
std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }
std::string leaf_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

std::vector<float> by_block(const Reordering& order, std::vector<float> values) {
  for (std::span rest(values); !rest.empty(); rest = rest.subspan(order.size()))
    std::ranges::copy(order.to_foreign(rest.first(order.size())), rest.begin());
  return values;
}

bool is_server(AdapterReader reader) {
  return reader == AdapterReader::vllm || reader == AdapterReader::sglang;
}

class AdapterLister {
 public:
  AdapterLister(const ExportedModel& exported, AdapterReader reader)
      : exported_(exported), reader_(reader), rank_(exported.config.lora.rank) {
    Config plain = exported.config;
    plain.lora = {};
    const ModelSpec spec(plain);
    const Family& family = exported.family;
    const bool has_experts = !family.hugging_face[0].is_dense && !family.modelling_file;
    // The newest transformers renames what it loads, and the other readers go by the files.
    const Wrapper* wrapper = exported.wrapper;
    if (wrapper) prefixes_ = wrapper->loaded;
    if (reader != AdapterReader::transformers)
      prefixes_ = wrapper ? wrapper->in_files : family.hugging_face[0].prefixes;
    for (const ForeignTensor& tensor :
         list_foreign_tensors(spec, family.hugging_face[0].under(prefixes_))) {
      const ParameterInfo& info = *tensor.parameter;
      if (info.name == "token_embedding" || info.name == "head") add_token_rows(tensor);
      if (!exported.config.lora.adapts(info.lora_target)) continue;
      if (info.kind == ParameterKind::expert && has_experts) {
        add_experts(tensor);
      } else {
        add_module(parent_of(tensor.stored.name), info, tensor.runs);
      }
    }
    // Where nothing matches, PEFT stops by itself.
    if (!modules.empty() && !tripwire_.empty()) modules.insert(tripwire_);
  }

  std::vector<AdapterTensor> tensors;
  std::set<std::string> modules;
  std::set<std::string> parameters;
  Json token_indices;  // by module

 private:
  [[nodiscard]] std::vector<float> read(const std::string& name, int64_t start,
                                        int64_t size) const {
    std::vector<float> values(size);
    exported_.weights.read(name, start, values);
    round_without_bias(values, exported_.type, name, start);
    return values;
  }

  void add(const std::string& name, const char* which, std::vector<int64_t> shape,
           std::function<std::vector<float>()> values) {
    tensors.push_back({{concat("base_model.model.", name, ".lora_", which, ".weight"),
                        std::move(shape), exported_.type},
                       std::move(values)});
  }

  // Despite its name, PEFT's tensor holds the rows themselves.
  void add_token_rows(const ForeignTensor& tensor) {
    const std::vector<int64_t>& tokens = exported_.config.lora.tokens;
    if (tokens.empty()) return;
    const std::string module = parent_of(tensor.stored.name);
    token_indices[leaf_of(module)] = tokens;
    const int64_t width = exported_.config.model.emb_dim;
    tensors.push_back(
        {{concat("base_model.model.", module, ".token_adapter.trainable_tokens_delta"),
          {std::ssize(tokens), width},
          exported_.type},
         [this, name = concat(tensor.parameter->name, rows_suffix),
          size = std::ssize(tokens) * width] { return read(name, 0, size); }});
  }

  // PEFT takes a short name such as down_proj for the stacked experts' too, and SGLang knows
  // Mixtral's names for tensors but not for targets.
  [[nodiscard]] std::string target_for(const std::string& module) const {
    // A tower has modules with the same short names.
    if (reader_ == AdapterReader::transformers || (exported_.wrapper && !is_server(reader_)))
      return module;
    std::string leaf = leaf_of(module);
    if (!is_server(reader_)) return leaf;
    return leaf == "w1"   ? "gate_proj"
           : leaf == "w2" ? "down_proj"
           : leaf == "w3" ? "up_proj"
                          : leaf;
  }

  void add_module(const std::string& module, const ParameterInfo& info,
                  const std::vector<ParameterRun>& runs) {
    const int64_t width = info.shape.back();
    const int64_t height = info.shape[info.shape.size() - 2];
    const int64_t first = runs[0].start / width;
    const int64_t adapter = first / height + adapter_of_row(info, first % height);
    int64_t rows = 0;
    for (const ParameterRun& run : runs) rows += run.size / width;
    modules.insert(target_for(module));
    add(module, "A", {rank_, width}, [=, this, name = concat(info.name, a_suffix)] {
      return read(name, adapter * rank_ * width, rank_ * width);
    });
    add(module, "B", {rows, rank_}, [=, this, name = concat(info.name, b_suffix)] {
      std::vector<float> all;
      for (const auto& [start, size] : runs)
        std::ranges::copy(read(name, start / width * rank_, size / width * rank_),
                          std::back_inserter(all));
      return all;
    });
  }

  // transformers 4 has the experts as the family's files do, and the newest has them stacked. The
  // servers have a module for each, unless it is vLLM and the files are the same as the stack.
  void add_experts(const ForeignTensor& tensor) {
    const ParameterInfo& info = *tensor.parameter;
    const std::string& stored = tensor.stored.name;
    const std::string module = concat(prefixes_.body, "layers.", info.unit - layer_unit(0), ".",
                                      exported_.family.experts_module);
    const bool is_up = info.name.ends_with(".up");
    const std::string stack = concat(module, ".", name_of_stack(info));
    const bool is_whole = tensor.runs[0].size == info.size() && tensor.stored.shape.size() == 3;
    if (reader_ == AdapterReader::transformers ||
        (stored == stack && reader_ != AdapterReader::sglang)) {
      if (tensor.runs[0].start > 0) return;
      if (stored != stack) tripwire_ = is_whole ? parent_of(stored) : parent_of(parent_of(stored));
      // PEFT wraps a module once for each parameter, so the first wrapper is the second's
      // base_layer.
      add_stack(stack, is_up ? module + ".base_layer" : module, tensor);
    } else if (!is_whole) {
      add_module(parent_of(stored), info, tensor.runs);
    } else if (reader_ == AdapterReader::transformers4) {
      tripwire_ = module;
      add_stack(stored, parent_of(stored), tensor);
    } else {
      for (int64_t expert = 0, start = 0; expert < info.shape[0]; ++expert) {
        for (const ParameterPart& part : info.parts) {
          const ParameterRun run{start, part.rows * info.shape.back()};
          add_module(concat(module, ".", expert, ".", is_up ? part.name : "down", "_proj"), info,
                     {run});
          start += run.size;
        }
      }
    }
  }

  void add_stack(const std::string& parameter, const std::string& wrapper,
                 const ForeignTensor& tensor) {
    const ParameterInfo& info = *tensor.parameter;
    parameters.insert(parameter);
    const int64_t experts = info.shape[0];
    const int64_t height = info.shape[1];
    const int64_t width = info.shape[2];
    // Each gives [experts, extent, rank].
    std::function<std::vector<float>()> in = [=, this, name = concat(info.name, a_suffix)] {
      return by_block({rank_, width, false, true}, read(name, 0, experts * rank_ * width));
    };
    std::function<std::vector<float>()> out = [=, this, name = concat(info.name, b_suffix),
                                               pairs = tensor.reordering.pairs] {
      return by_block({height, rank_, pairs, false}, read(name, 0, experts * height * rank_));
    };
    // transformers 4 does not tell PEFT that a stack is transposed.
    const bool swaps = reader_ == AdapterReader::transformers4 && tensor.reordering.transposes;
    if (swaps) std::swap(in, out);
    const int64_t across = swaps ? height : width;
    const int64_t down = swaps ? width : height;
    add(wrapper, "A", {experts * rank_, across},
        [=, this] { return by_block({across, rank_, false, true}, in()); });
    add(wrapper, "B", {down, rank_ * experts},
        [=, this] { return by_block({experts, down * rank_, false, true}, out()); });
  }

  const ExportedModel& exported_;
  AdapterReader reader_;
  int64_t rank_;
  Prefixes prefixes_;
  // A module that only the other versions of transformers have, and that PEFT cannot adapt. As a
  // target it makes PEFT stop there, where it would go on without the experts' adapters.
  std::string tripwire_;
};

}  // namespace

void write_peft(const ExportedModel& exported, const AdapterTarget& target, const Path& folder) {
  const LoraConfig& lora = exported.config.lora;
  if (is_server(target.reader) && exported.family.modelling_file) {
    reject("vLLM and SGLang have no class for this model, which needs modeling_conclave.py. ",
           "Leave out --reader");
  }
  if (is_server(target.reader) && !lora.tokens.empty()) {
    reject("this run trained the embeddings of ", plural(std::ssize(lora.tokens), "token"),
           " (lora.tokens), which vLLM and SGLang do not read from an adapter. Use --format hf");
  }
  const AdapterLister adapter(exported, target.reader);
  std::filesystem::create_directory(folder);
  Json config = {{"peft_type", "LORA"},
                 {"task_type", "CAUSAL_LM"},
                 {"base_model_name_or_path", target.base},
                 {"revision", target.revision.empty() ? Json() : Json(target.revision)},
                 {"r", lora.rank},
                 {"lora_alpha", lora.alpha},
                 {"lora_dropout", 0},
                 {"bias", "none"},
                 {"inference_mode", true},
                 {"target_modules", adapter.modules}};
  if (!adapter.parameters.empty()) config["target_parameters"] = adapter.parameters;
  if (!lora.tokens.empty()) config["trainable_token_indices"] = adapter.token_indices;
  write_text_settings(exported, folder);
  write_file(folder / "adapter_config.json",
             config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
  std::vector<StoredTensor> stored(adapter.tensors.size());
  std::ranges::transform(adapter.tensors, stored.begin(), &AdapterTensor::stored);
  OutputFile file(folder / "adapter_model.safetensors");
  file.write(safetensors_header(stored, {{"conclave_export_version", concat(export_version)}}));
  for (const AdapterTensor& tensor : adapter.tensors)
    file.write(encode_elements(tensor.read(), exported.type));
  file.sync();
}

}  // namespace conclave

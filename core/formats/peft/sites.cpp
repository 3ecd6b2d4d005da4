#include "core/formats/peft/sites.h"

namespace conclave {

std::string usual_name(std::string name) {
  name += ".";
  for (const auto& [other, usual] : std::initializer_list<std::pair<std::string_view, const char*>>{
           {"language_model.", ""},
           {"backbone.", "model."},
           {".embeddings.", ".embed_tokens."},
           {".weight.", "."},
           {".block_sparse_moe.", ".mlp."},
           {".router.layer.", ".gate."},
           {".router.", ".gate."},
           {".input_linear.", ".experts.gate_up_proj."},
           {".output_linear.", ".experts.down_proj."},
           {".w1.", ".gate_proj."},
           {".w2.", ".down_proj."},
           {".w3.", ".up_proj."}}) {
    if (const size_t at = name.find(other); at != std::string::npos)
      name.replace(at, other.size(), usual);
  }
  return name;
}

std::string name_of_stack(const ParameterInfo& experts) {
  if (!experts.name.ends_with(".up")) return "down_proj";
  return experts.parts.size() > 1 ? "gate_up_proj" : "up_proj";
}

AdapterSites::AdapterSites(const ModelSpec& spec, const Family& family) {
  const TensorNames& names = family.hugging_face[0];
  for (const ForeignTensor& tensor : list_foreign_tensors(spec, names)) {
    const ParameterInfo& info = *tensor.parameter;
    const bool is_stack =
        info.kind == ParameterKind::expert && info.shape.size() == 3 && !names.is_dense;
    if (!is_stack) {
      sites_[usual_name(tensor.stored.name)] = {&info, tensor.runs, 1, tensor.reordering};
      continue;
    }
    if (tensor.runs[0].start > 0) continue;
    const std::string module =
        usual_name(concat("model.layers.", info.unit - layer_unit(0), ".", family.experts_module));
    const bool is_up = info.name.ends_with(".up");
    sites_[concat(module, name_of_stack(info), ".")] = {
        &info, {{0, info.size()}}, info.shape[0], tensor.reordering};
    for (int64_t expert = 0, start = 0; expert < info.shape[0]; ++expert) {
      for (const ParameterPart& part : info.parts) {
        const ParameterRun run{start, part.rows * info.shape.back()};
        sites_[concat(module, expert, ".", is_up ? part.name : "down", "_proj.")] = {&info, {run}};
        start += run.size;
      }
    }
  }
}

const AdapterSite* AdapterSites::find(const std::string& name) const {
  const auto found = sites_.find(usual_name(name));
  return found == sites_.end() ? nullptr : &found->second;
}

}  // namespace conclave

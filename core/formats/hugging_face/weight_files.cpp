#include "core/formats/hugging_face/weight_files.h"

#include <set>

#include "core/formats/hugging_face/quantised_tensor.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

std::set<std::string> file_names(const Path& folder) {
  const std::string single = "model.safetensors";
  if (fs::exists(folder / single)) return {single};
  const Path index = folder / "model.safetensors.index.json";
  if (!fs::exists(index)) {
    reject(folder.string(), ": found neither model.safetensors nor ", index.filename().string(),
           "; Conclave reads weights only in safetensors");
  }
  return with_json_file(index, [](const json& fields) {
    std::set<std::string> listed;
    for (const json& name : fields.at("weight_map"))
      listed.insert(Path(name.get<std::string>()).filename());
    return listed;
  });
}

}  // namespace

bool holds_weights(const Path& folder) {
  return fs::exists(folder / "model.safetensors") ||
         fs::exists(folder / "model.safetensors.index.json");
}

std::vector<Path> list_weight_files(const Path& folder) {
  std::vector<Path> paths;
  for (const std::string& name : file_names(folder)) paths.push_back(folder / name);
  return paths;
}

WeightTensors open_weight_files(const Path& folder, const Quantization& quantization) {
  TensorsInFiles stored;
  for (const Path& path : list_weight_files(folder)) {
    const auto file =
        std::make_shared<const SafetensorsFile>(path, SafetensorsFile::Types::also_bytes);
    for (const auto& [name, entry] : file->entries()) {
      if (!stored.emplace(name, TensorInFile{file, &entry.tensor}).second)
        reject(folder.string(), ": ", name, " is in two files");
    }
  }
  WeightTensors tensors = take_quantised_tensors(stored, quantization);
  for (const auto& [name, tensor] : stored) {
    const ElementType type = tensor.stored->type;
    if (!is_plain(type)) {
      reject(tensor.file->path().string(), ": tensor ", name, " is ",
             format_of(type).in_safetensors.value(),
             ", which the quantization_config of config.json does not explain");
    }
    const auto read = [tensor](int64_t start, std::span<float> out) {
      tensor.file->read(tensor.stored->name, start, out);
    };
    if (!tensors.emplace(name, WeightTensor{tensor.file->path(), tensor.stored->shape, type, read})
             .second)
      reject(folder.string(), ": ", name, " is there both quantised and not");
  }
  return tensors;
}

}  // namespace conclave

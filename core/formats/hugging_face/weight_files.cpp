#include "core/formats/hugging_face/weight_files.h"

#include <cmath>
#include <set>
#include <utility>

#include "core/util/portable.h"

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

// Removes and returns the scales of the tensor `name`.
WeightTensor take_scales(WeightTensors& tensors, const std::string& name,
                         const std::string& scales_name, const std::vector<int64_t>& shape) {
  auto scales = tensors.extract(scales_name);
  if (!scales)
    reject(tensors.at(name).file.string(), ": ", name, " is quantised, but ", scales_name,
           " is missing");
  if (scales.mapped().shape != shape) {
    reject(scales.mapped().file.string(), ": ", scales_name, " has shape ",
           json(scales.mapped().shape), ", but its tensor needs ", json(shape));
  }
  return std::move(scales.mapped());
}

// Each block of a matrix is multiplied by its scale. The last blocks may be partial.
void widen_fp8(WeightTensors& tensors, const std::string& name, const Quantization& blocks) {
  WeightTensor& tensor = tensors.at(name);
  const int64_t width = tensor.shape.back();
  const int64_t height = tensor.shape[tensor.shape.size() - 2];
  std::vector<int64_t> shape = tensor.shape;
  const int64_t across = shape.back() = ceil_div(width, blocks.block_columns);
  const int64_t down = shape[shape.size() - 2] = ceil_div(height, blocks.block_rows);
  const WeightTensor scales = take_scales(tensors, name, name + "_scale_inv", shape);
  tensor.read = [=, narrow = tensor.read](int64_t start, std::span<float> out) {
    narrow(start, out);
    std::vector<float> factors(across);
    for (int64_t band = -1; !out.empty();) {
      const int64_t row = start / width;
      const int64_t own_band = row / height * down + row % height / blocks.block_rows;
      if (std::exchange(band, own_band) != own_band) scales.read(band * across, factors);
      const int64_t column = start % width;
      const int64_t count = std::min(
          {std::ssize(out), width - column, blocks.block_columns - column % blocks.block_columns});
      for (float& value : out.first(count)) value *= factors[column / blocks.block_columns];
      start += count;
      out = out.subspan(count);
    }
  };
}

// A block is 32 values of four bits, the low four of a byte first, which share a power of two.
void widen_mxfp4(WeightTensors& tensors, const std::string& name) {
  static constexpr int64_t block = 32;
  static constexpr std::array<float, 8> magnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  WeightTensor& tensor = tensors.at(name);
  tensor.shape.pop_back();
  const WeightTensor scales =
      take_scales(tensors, name, name.substr(0, name.rfind('_')) + "_scales", tensor.shape);
  if (scales.type != ElementType::u8)
    reject(scales.file.string(), ": the scales of ", name, " are not U8");
  tensor.shape.back() *= block;
  tensor.read = [scales, narrow = tensor.read](int64_t start, std::span<float> out) {
    const int64_t first = start / block;
    std::vector<float> powers(ceil_div(start + std::ssize(out), block) - first);
    std::vector<float> bytes(powers.size() * block / 2);
    scales.read(first, powers);
    narrow(first * block / 2, bytes);
    for (float& power : powers) power = std::ldexp(1.0F, static_cast<int>(power) - 127);
    for (int64_t at = start % block; float& value : out) {
      const int code = static_cast<int>(bytes[at / 2]) >> (at % 2 * 4) & 15;
      value = (code < 8 ? magnitudes[code] : -magnitudes[code - 8]) * powers[at++ / block];
    }
  };
}

void widen(WeightTensors& tensors, const Quantization& quantization) {
  using Method = Quantization::Method;
  // Each tensor's scales come after it in the map, and are gone before the loop reaches them.
  for (const auto& [name, tensor] : tensors) {
    const std::vector<int64_t>& shape = tensor.shape;
    if (is_plain(tensor.type)) continue;
    const bool is_fp8 = tensor.type == ElementType::fp8;
    if (is_fp8 && quantization.method == Method::block_fp8 && shape.size() >= 2) {
      widen_fp8(tensors, name, quantization);
    } else if (tensor.type == ElementType::u8 && quantization.method == Method::mxfp4 &&
               name.ends_with("_blocks") && shape.size() >= 2 && shape.back() == 16) {
      widen_mxfp4(tensors, name);
    } else {
      reject(tensor.file.string(), ": tensor ", name, " is ",
             format_of(tensor.type).in_safetensors.value(),
             ", which the quantization_config of config.json does not explain");
    }
  }
}

}  // namespace

Quantization read_quantization(const ConfigFile& file) {
  if (file.get("quantization_config").is_null()) return {};
  const ConfigFile section = file.section("quantization_config");
  const json method = section.get("quant_method");
  const json block = section.get("weight_block_size");
  if (method == "mxfp4") return {Quantization::Method::mxfp4};
  const auto is_size = [](const json& size) {
    return size.is_number_integer() && size >= 1 && size <= 1 << 20;
  };
  if (method != "fp8" || !block.is_array() || block.size() != 2 ||
      !std::ranges::all_of(block, is_size)) {
    reject(file.source(), ": quantization_config is ",
           file.get("quantization_config").dump().substr(0, 200),
           ". Conclave reads block FP8 and MXFP4; use the model's unquantised release");
  }
  return {Quantization::Method::block_fp8, block[0], block[1]};
}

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
  WeightTensors tensors;
  for (const Path& path : list_weight_files(folder)) {
    const auto file =
        std::make_shared<const SafetensorsFile>(path, SafetensorsFile::Types::also_bytes);
    for (const auto& [name, entry] : file->entries()) {
      const auto read = [file, key = &entry.tensor.name](int64_t start, std::span<float> out) {
        file->read(*key, start, out);
      };
      if (!tensors
               .emplace(name,
                        WeightTensor{file->path(), entry.tensor.shape, entry.tensor.type, read})
               .second)
        reject(folder.string(), ": ", name, " is in two files");
    }
  }
  widen(tensors, quantization);
  return tensors;
}

}  // namespace conclave

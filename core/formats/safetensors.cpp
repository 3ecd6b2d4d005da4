#include "core/formats/safetensors.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/util/json.h"
#include "core/util/portable.h"

namespace conclave {
namespace {

using nlohmann::json;

constexpr int64_t length_bytes = 8;
constexpr uint64_t largest_header = 100'000'000;  // the format's own limit

SafetensorsFile::Entry parse_entry(const Path& path, const std::string& name, const json& fields,
                                   int64_t data_start, int64_t file_size,
                                   SafetensorsFile::Types allowed) {
  const auto where = concat(path.string(), ": tensor ", name);
  const auto type_name = fields.at("dtype").get<std::string>();
  const auto format = std::ranges::find_if(element_formats(), [&](const ElementFormat& known) {
    return known.in_safetensors == type_name &&
           (is_plain(known.type) || allowed == SafetensorsFile::Types::also_bytes);
  });
  if (format == element_formats().end())
    reject(where, " is ", type_name, "; expected F32, F16 or BF16");
  const StoredTensor tensor{name, whole_numbers(fields.at("shape")), format->type};
  const int64_t begin = whole_number(fields.at("data_offsets").at(0));
  const int64_t end = whole_number(fields.at("data_offsets").at(1));
  if (end < begin || end > file_size - data_start) {
    reject(where, " lies outside the file's ", file_size, " bytes; the file may be truncated");
  }
  if (!tensor.has_possible_shape()) reject(where, " has an impossible shape");
  if (tensor.bytes() != end - begin) {
    reject(where, " takes ", end - begin, " bytes, but its shape needs ", tensor.bytes());
  }
  return {tensor, data_start + begin};
}

}  // namespace

bool StoredTensor::has_possible_shape() const {
  int64_t bound = 8;  // bytes for each element, with room to add an offset
  return std::ranges::none_of(shape, [&](int64_t extent) {
    return extent < 0 || __builtin_mul_overflow(bound, extent, &bound);
  });
}

int64_t StoredTensor::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string safetensors_header(const std::vector<StoredTensor>& tensors,
                               std::map<std::string, std::string> metadata) {
  metadata["format"] = "pt";
  json header = {{"__metadata__", metadata}};
  int64_t offset = 0;
  for (const StoredTensor& tensor : tensors) {
    header[tensor.name] = {{"dtype", format_of(tensor.type).in_safetensors.value()},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = header.dump();
  const int64_t length = round_up(std::ssize(text), length_bytes);
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), length_bytes) + text;
}

SafetensorsFile::SafetensorsFile(Path path, Types allowed) : path_(std::move(path)) {
  const InputFile file(path_);
  uint64_t length = 0;
  file.read(0, std::span(reinterpret_cast<char*>(&length), length_bytes));
  if (length > largest_header || std::cmp_greater(length + length_bytes, file.size())) {
    reject(path_.string(),
           ": this is not a safetensors file, or it is truncated: its header claims ", length,
           " bytes, and the file has ", file.size());
  }
  std::string text(length, ' ');
  file.read(length_bytes, text);
  with_json(text, path_.string(), [&](const json& header) {
    for (const auto& [name, fields] : header.get_ref<const json::object_t&>()) {
      if (name == "__metadata__") continue;
      entries_[name] =
          parse_entry(path_, name, fields, length_bytes + std::ssize(text), file.size(), allowed);
    }
  });
}

void SafetensorsFile::read(const std::string& name, int64_t start, std::span<float> out) const {
  const ElementType type = entries_.at(name).tensor.type;
  const int64_t first = start * bytes_of(type);
  if (type == ElementType::fp32)
    return read_bytes(name, first, {reinterpret_cast<char*>(out.data()), out.size_bytes()});
  std::string bytes(out.size() * bytes_of(type), '\0');
  read_bytes(name, first, bytes);
  decode_elements(bytes.data(), type, out);
}

void SafetensorsFile::read_bytes(const std::string& name, int64_t start,
                                 std::span<char> out) const {
  InputFile(path_).read(entries_.at(name).position + start, out);
}

}  // namespace conclave

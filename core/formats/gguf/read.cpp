#include <algorithm>
#include <array>

#include "core/formats/gguf/gguf.h"
#include "core/util/error.h"
#include "core/util/portable.h"

namespace conclave {
namespace {

class Cursor {
 public:
  explicit Cursor(const Path& path) : path_(path), file_(path) {}

  [[nodiscard]] int64_t position() const { return static_cast<int64_t>(position_); }
  [[nodiscard]] int64_t size() const { return std::ssize(file_.bytes()); }

  [[noreturn]] void damaged() const {
    reject(path_.string(), ": this GGUF file is truncated or damaged");
  }

  std::string_view take(uint64_t count) {
    if (count > file_.bytes().size() - position_) damaged();
    position_ += count;
    return file_.bytes().substr(position_ - count, count);
  }

  template <class Number>
  Number number() {
    Number value;
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string text() { return std::string(take(number<uint64_t>())); }

  void skip(uint32_t type) {
    constexpr std::array<uint64_t, 13> sizes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    uint64_t count = 1;
    if (type == static_cast<uint32_t>(GgufValue::list)) {
      type = number<uint32_t>();
      count = number<uint64_t>();
    }
    if (type >= sizes.size()) damaged();
    for (; count > 0; --count) take(sizes[type] > 0 ? sizes[type] : number<uint64_t>());
  }

 private:
  const Path& path_;
  MappedFile file_;
  uint64_t position_ = 0;
};

}  // namespace

GgufHeader read_gguf_header(const Path& path) {
  Cursor cursor(path);
  if (cursor.size() < 8 || cursor.take(4) != "GGUF" || cursor.number<uint32_t>() != 3) {
    reject(path.string(), ": this is not a GGUF file of version 3");
  }
  GgufHeader header;
  const auto tensors = cursor.number<uint64_t>();
  for (auto keys = cursor.number<uint64_t>(); keys > 0; --keys) {
    const std::string key = cursor.text();
    const auto type = cursor.number<uint32_t>();
    if (type == static_cast<uint32_t>(GgufValue::u32)) {
      header.numbers[key] = cursor.number<uint32_t>();
    } else if (key == "general.architecture" && type == static_cast<uint32_t>(GgufValue::text)) {
      header.architecture = cursor.text();
    } else {
      cursor.skip(type);
    }
  }
  int64_t end = 0;
  while (header.tensors.size() < tensors) {
    StoredTensor& tensor = header.tensors.emplace_back(StoredTensor{cursor.text()});
    const auto dimensions = cursor.number<uint32_t>();
    if (dimensions > 4) cursor.damaged();
    while (tensor.shape.size() < dimensions)
      tensor.shape.insert(tensor.shape.begin(), cursor.number<int64_t>());
    const std::optional type = cursor.number<uint32_t>();
    const auto format = std::ranges::find(element_formats(), type, &ElementFormat::in_gguf);
    if (format == element_formats().end()) {
      reject(path.string(), ": ", tensor.name, " is of GGUF's type ", *type,
             ", which Conclave does not read");
    }
    tensor.type = format->type;
    if (format->block > 1 && (dimensions == 0 || tensor.shape.back() % format->block != 0)) {
      reject(path.string(), ": the rows of ", tensor.name, " are not whole blocks of ",
             format->name);
    }
    const auto offset = cursor.number<int64_t>();
    if (!tensor.has_possible_shape() || offset < end || offset > cursor.size()) cursor.damaged();
    header.positions.push_back(offset);
    end = offset + tensor.bytes();
  }
  const int64_t data_start = round_up(cursor.position(), gguf_alignment);
  if (data_start + end > cursor.size()) cursor.damaged();
  for (int64_t& position : header.positions) position += data_start;
  return header;
}

WeightTensors open_gguf_tensors(const Path& path) {
  const GgufHeader header = read_gguf_header(path);
  const auto file = std::make_shared<const InputFile>(path);
  WeightTensors tensors;
  for (size_t i = 0; i < header.tensors.size(); ++i) {
    const StoredTensor& stored = header.tensors[i];
    const auto read = [file, path, stored, first = header.positions[i]](int64_t start,
                                                                        std::span<float> out) {
      const int64_t block = format_of(stored.type).block;
      std::vector<float> values(round_up(start % block + std::ssize(out), block));
      std::string bytes(bytes_of(stored.type, std::ssize(values)), '\0');
      file->read(first + bytes_of(stored.type, start - start % block), bytes);
      if (const auto damaged = first_damaged_block(bytes, stored.type))
        reject(path.string(), ": block ", start / block + *damaged, " of ", stored.name,
               " is damaged");
      decode_elements(bytes.data(), stored.type, values);
      std::copy_n(values.begin() + start % block, out.size(), out.begin());
    };
    tensors[stored.name] = {path, stored.shape, stored.type, read};
  }
  return tensors;
}

}  // namespace conclave

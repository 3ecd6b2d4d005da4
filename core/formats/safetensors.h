#pragma once

#include <map>
#include <vector>

#include "core/elements/elements.h"
#include "core/util/files.h"

namespace conclave {

struct StoredTensor {
  std::string name;
  std::vector<int64_t> shape;
  ElementType type = ElementType::fp32;

  // Validates a shape read from a file: no extent is negative, and bytes() cannot overflow.
  [[nodiscard]] bool has_possible_shape() const;
  [[nodiscard]] int64_t size() const;
  [[nodiscard]] int64_t bytes() const { return bytes_of(type, size()); }
};

// The header of a safetensors file. The tensors' bytes must follow it, in the order given.
std::string safetensors_header(const std::vector<StoredTensor>& tensors,
                               std::map<std::string, std::string> metadata = {});

// Reads ranges of tensors on demand. Only the header is kept in memory.
class SafetensorsFile {
 public:
  enum class Types : std::uint8_t { floats, also_bytes };

  // Checks the header against the file's size. A bad header is an InputError that names the file.
  explicit SafetensorsFile(Path path, Types allowed = Types::floats);

  struct Entry {
    StoredTensor tensor;
    int64_t position;  // file offset of the tensor's first byte
  };

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }

  // Reads out.size() elements of the flattened tensor from element `start`, converted to fp32.
  void read(const std::string& name, int64_t start, std::span<float> out) const;
  // Reads the tensor's bytes from byte `start` on, as they are.
  void read_bytes(const std::string& name, int64_t start, std::span<char> out) const;

 private:
  Path path_;
  std::map<std::string, Entry> entries_;
};

}  // namespace conclave

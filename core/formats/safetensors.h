#pragma once

#include <map>
#include <vector>

#include "core/formats/elements.h"
#include "core/util/files.h"

namespace conclave {

struct StoredTensor {
  std::string name;
  std::vector<int64_t> shape;
  ElementType type = ElementType::fp32;

  // Whether `size` and `bytes` are safe to compute, for a shape that came from a file.
  [[nodiscard]] bool has_possible_shape() const;
  [[nodiscard]] int64_t size() const;
  [[nodiscard]] int64_t bytes() const { return size() * bytes_of(type); }
};

// What a safetensors file starts with. The tensors' bytes follow it, in the order given.
std::string safetensors_header(const std::vector<StoredTensor>& tensors);

// Reads pieces of tensors on request; it holds only the header in memory.
class SafetensorsFile {
 public:
  // Checks the header against the file's size. A fault is an InputError that names the file.
  explicit SafetensorsFile(Path path);

  struct Entry {
    StoredTensor tensor;
    int64_t position;  // of its first byte in the file
  };

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }

  void read(const std::string& name, int64_t start, std::span<float> out) const;

 private:
  Path path_;
  std::map<std::string, Entry> entries_;
};

}  // namespace conclave

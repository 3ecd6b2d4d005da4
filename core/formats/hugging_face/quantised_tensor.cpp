#include "core/formats/hugging_face/quantised_tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/elements/blocks.h"
#include "core/util/portable.h"

namespace conclave {
namespace {

using Method = Quantization::Method;

// Of codes of four bits, as publishers pack them: the low half of a byte comes first.
int packed_code(const uint8_t* bytes, int64_t i) { return bytes[i / 2] >> (i % 2 * 4) & 15; }

// A stack of matrices. In each, a rectangle of codes shares a scale, and the last may be partial.
class QuantisedMatrices {
 public:
  QuantisedMatrices(TensorInFile codes, TensorInFile scales, const std::vector<int64_t>& shape,
                    const Quantization& quantization)
      : codes_(std::move(codes)),
        scales_(std::move(scales)),
        method_(quantization.method),
        height_(quantization.method == Method::block_fp8 ? shape[shape.size() - 2] : 1),
        width_(shape.back()),
        row_bytes_(method_ == Method::block_fp8 ? width_ : 4 * ceil_div(width_, 8)),
        group_rows_(quantization.block_rows),
        group_columns_(quantization.block_columns) {}

  void read(int64_t start, std::span<float> out) const {
    float* to = out.data();
    for_each_run(start, std::ssize(out), group_columns_,
                 [&](const uint8_t* row, int64_t column, int64_t count, float scale) {
                   for (int64_t i = column; i < column + count; ++i) *to++ = scale * code(row, i);
                 });
  }

  template <class Block>
  void read_blocks(int64_t start, std::span<char> out) const {
    char* to = out.data();
    for_each_run(start, elements_in(Block::type, std::ssize(out)), Block::size,
                 [&](const uint8_t* row, int64_t column, int64_t /*count*/, float scale) {
                   const Block block = repack<Block>(row, column, scale);
                   std::memcpy(to, &block, sizeof block);
                   to += sizeof block;
                 });
  }

 private:
  [[nodiscard]] float code(const uint8_t* row, int64_t i) const {
    if (method_ == Method::block_fp8) return from_e4m3(row[i]);
    if (method_ == Method::mxfp4) return from_e2m1(packed_code(row, i));
    return static_cast<float>(packed_code(row, i) - 8);
  }

  template <class Block>
  static Block repack(const uint8_t* row, int64_t column, float scale) {
    Block block{};
    if constexpr (Block::type == ElementType::mxfp4) {
      block.exponent = same_bits<uint32_t>(scale) >> 23;
    } else {
      block.d = scale;
    }
    if constexpr (Block::type == ElementType::block_fp8) {
      std::memcpy(block.codes, row + column, Block::size);
    } else {
      const uint8_t* bytes = row + column / 2;
      for (int i = 0; i < 16; ++i)
        block.codes[i] = packed_code(bytes, i) | packed_code(bytes, i + 16) << 4;
    }
    return block;
  }

  // The row of scales that a row of the stack has.
  [[nodiscard]] int64_t band_of(int64_t row) const {
    return row / height_ * ceil_div(height_, group_rows_) + row % height_ / group_rows_;
  }

  [[noreturn]] static void damaged(const TensorInFile& part, int64_t row, const char* fault) {
    reject(part.file->path().string(), ": ", part.stored->name, " is damaged: row ", row, " has ",
           fault);
  }

  // Calls task(a row's codes, a column, a count, their scale) for elements [start, start + size),
  // cut at each multiple of `run` in a row. `run` divides the width of a scale's rectangle.
  template <class Task>
  void for_each_run(int64_t start, int64_t size, int64_t run, Task task) const {
    if (size == 0) return;
    const int64_t first = start / width_;
    const int64_t last = (start + size - 1) / width_;
    const int64_t across = ceil_div(width_, group_columns_);
    std::vector<uint8_t> codes((last - first + 1) * row_bytes_);
    codes_.file->read_bytes(codes_.stored->name, first * row_bytes_,
                            {reinterpret_cast<char*>(codes.data()), codes.size()});
    std::vector<float> scales((band_of(last) - band_of(first) + 1) * across);
    scales_.file->read(scales_.stored->name, band_of(first) * across, scales);
    if (method_ == Method::mxfp4) {
      for (float& scale : scales) scale = from_e8m0(static_cast<uint32_t>(scale));
    }
    const float largest_code = method_ == Method::block_fp8 ? 448 : 8;
    for (int64_t row = first; row <= last; ++row) {
      const std::span own_codes(&codes[(row - first) * row_bytes_], row_bytes_);
      const std::span own_scales(&scales[(band_of(row) - band_of(first)) * across], across);
      if (!std::ranges::all_of(own_scales,
                               [&](float scale) { return std::isfinite(scale * largest_code); }))
        damaged(scales_, band_of(row), "a scale that is too large, or not a number");
      if (method_ == Method::block_fp8 &&
          std::ranges::count_if(own_codes, [](uint8_t byte) { return (byte & 0x7f) == 0x7f; }) > 0)
        damaged(codes_, row, "a code that is not a number");
      const int64_t end = std::min(width_, start + size - row * width_);
      for (int64_t column = std::max<int64_t>(0, start - row * width_); column < end;) {
        const int64_t count = std::min(end - column, run - column % run);
        task(own_codes.data(), column, count, own_scales[column / group_columns_]);
        column += count;
      }
    }
  }

  TensorInFile codes_;
  TensorInFile scales_;
  Method method_;
  int64_t height_;
  int64_t width_;
  int64_t row_bytes_;
  int64_t group_rows_;
  int64_t group_columns_;
};

bool is_codes_of(Method method, const StoredTensor& tensor) {
  if (tensor.shape.size() < 2 || tensor.size() == 0) return false;
  if (method == Method::block_fp8) return tensor.type == ElementType::fp8;
  if (method == Method::int4)
    return tensor.type == ElementType::i32 && tensor.name.ends_with(".weight_packed");
  return method == Method::mxfp4 && tensor.type == ElementType::u8 &&
         tensor.name.ends_with("_blocks") && tensor.shape.back() == 16;
}

// Removes and returns a tensor that belongs to `codes`.
TensorInFile take_part(TensorsInFiles& tensors, const TensorInFile& codes, const std::string& name,
                       const std::vector<int64_t>& shape,
                       std::initializer_list<ElementType> types) {
  auto found = tensors.extract(name);
  if (!found) {
    reject(codes.file->path().string(), ": ", codes.stored->name, " is quantised, but ", name,
           " is missing");
  }
  const StoredTensor& stored = *found.mapped().stored;
  const std::string where = concat(found.mapped().file->path().string(), ": ", name);
  if (std::ranges::count(types, stored.type) == 0) {
    reject(where, " is ", format_of(stored.type).in_safetensors.value(), "; expected ",
           format_of(*types.begin()).in_safetensors.value());
  }
  if (stored.shape != shape)
    reject(where, " has shape ", Json(stored.shape), ", but its tensor needs ", Json(shape));
  return std::move(found.mapped());
}

// Each row of codes is padded to whole words, and a tensor says what the shape was.
std::vector<int64_t> take_int4_shape(TensorsInFiles& tensors, const TensorInFile& codes,
                                     const std::string& name) {
  std::vector<int64_t> shape = codes.stored->shape;
  const TensorInFile part =
      take_part(tensors, codes, name, {std::ssize(shape)}, {ElementType::i32, ElementType::i64});
  std::vector<float> said(shape.size());
  part.file->read(name, 0, said);
  const double padding = 8 * static_cast<double>(shape.back()) - said.back();
  if (padding < 0 || padding >= 8 || !std::equal(said.begin(), said.end() - 1, shape.begin())) {
    reject(part.file->path().string(), ": ", name, " does not agree with the shape of ",
           codes.stored->name, ", ", Json(shape));
  }
  shape.back() = static_cast<int64_t>(said.back());
  return shape;
}

std::pair<std::string, WeightTensor> join_parts(TensorsInFiles& tensors, const TensorInFile& codes,
                                                const Quantization& quantization) {
  const Method method = quantization.method;
  std::string name = codes.stored->name;
  const std::string stem = name.substr(0, name.rfind('_'));
  std::vector<int64_t> shape = codes.stored->shape;
  if (method == Method::mxfp4) {
    shape.pop_back();
    shape.back() *= Mxfp4Block::size;
  } else if (method == Method::int4) {
    name = stem;
    shape = take_int4_shape(tensors, codes, stem + "_shape");
  }
  std::vector<int64_t> grid = shape;
  grid.back() = ceil_div(grid.back(), quantization.block_columns);
  if (method == Method::block_fp8)
    grid[grid.size() - 2] = ceil_div(grid[grid.size() - 2], quantization.block_rows);
  const TensorInFile scales =
      method == Method::mxfp4
          ? take_part(tensors, codes, stem + "_scales", grid, {ElementType::u8})
          : take_part(tensors, codes, name + (method == Method::int4 ? "_scale" : "_scale_inv"),
                      grid, {ElementType::fp32, ElementType::bf16, ElementType::fp16});
  const auto matrices =
      std::make_shared<const QuantisedMatrices>(codes, scales, shape, quantization);
  WeightTensor tensor{codes.file->path(), shape, codes.stored->type,
                      std::bind_front(&QuantisedMatrices::read, matrices)};
  tensor.format = quantization.format_for(shape.back());
  if (tensor.format) {
    tensor.read_blocks =
        std::bind_front(method == Method::mxfp4  ? &QuantisedMatrices::read_blocks<Mxfp4Block>
                        : method == Method::int4 ? &QuantisedMatrices::read_blocks<Int4Block>
                                                 : &QuantisedMatrices::read_blocks<Fp8Block>,
                        matrices);
  }
  return {name, tensor};
}

}  // namespace

WeightTensors take_quantised_tensors(TensorsInFiles& tensors, const Quantization& quantization) {
  TensorsInFiles all_codes;
  for (auto next = tensors.begin(); next != tensors.end();) {
    const auto one = next++;
    if (is_codes_of(quantization.method, *one->second.stored))
      all_codes.insert(tensors.extract(one));
  }
  WeightTensors taken;
  for (const auto& [name, codes] : all_codes)
    taken.insert(join_parts(tensors, codes, quantization));
  return taken;
}

}  // namespace conclave

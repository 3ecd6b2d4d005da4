#include "core/formats/families/foreign_tensors.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/formats/rounding.h"
#include "core/util/error.h"

namespace conclave {
namespace {

using Rows = std::span<const TensorName>;

constexpr std::string_view layer_mark = "{layer}";
constexpr std::string_view expert_mark = "{expert}";

bool has(const TensorName& row, std::string_view mark) {
  return row.foreign.find(mark) != std::string_view::npos;
}

// Removes and returns the first rows, as far as they agree in whether they have the mark.
Rows take_alike(Rows& rows, std::string_view mark) {
  const auto end = std::ranges::find_if(
      rows, [&](const TensorName& row) { return has(row, mark) != has(rows[0], mark); });
  const Rows taken(rows.begin(), end);
  rows = rows.subspan(taken.size());
  return taken;
}

int64_t row_count(const ParameterInfo& info) {
  return info.shape[info.kind == ParameterKind::expert ? 1 : 0];
}

// The rows of a parameter, or of each of its experts, that a part has: none if it has no such part.
std::vector<ParameterRun> rows_of(const ParameterInfo& info, std::string_view name) {
  if (name.empty()) return {{0, row_count(info)}};
  const size_t plus = name.find('+');
  std::vector<ParameterRun> found;
  for (int64_t first = 0; const ParameterPart& part : info.parts) {
    if (part.name == name.substr(0, plus) || part.name == name.substr(plus + 1))
      found.push_back({first, part.rows});
    first += part.rows;
  }
  return found;
}

std::vector<ParameterRun> by_key_head(const std::vector<ParameterRun>& parts,
                                      const RecurrentShape& shape) {
  std::vector<ParameterRun> kinds;  // each has equal rows for all key heads
  for (ParameterRun part : parts) {
    for (; part.size > shape.value_width(); part.size -= shape.key_width())
      kinds.push_back(
          {std::exchange(part.start, part.start + shape.key_width()), shape.key_width()});
    kinds.push_back(part);
  }
  std::vector<ParameterRun> rows;
  for (int64_t head = 0; head < shape.key_heads; ++head) {
    for (const auto& [start, size] : kinds)
      rows.push_back({start + head * size / shape.key_heads, size / shape.key_heads});
  }
  return rows;
}

// A part has one row for each value head, or else ends with all their values' rows.
std::vector<ParameterRun> tiled(const ParameterRun& part, const RecurrentShape& shape) {
  const int64_t each = part.size == shape.heads ? 1 : shape.value_dim;
  const int64_t before = part.size - shape.heads * each;
  std::vector<ParameterRun> rows;
  if (before > 0) rows.push_back({part.start, before});
  for (int64_t place = 0; place < shape.heads; ++place) {
    const int64_t head =
        place % shape.key_heads * (shape.heads / shape.key_heads) + place / shape.key_heads;
    rows.push_back({part.start + before + head * each, each});
  }
  return rows;
}

// Calls move(our index, the foreign index) for each of `size` elements. It goes by bands of rows,
// so that a transposition stays in the cache.
template <class Move>
void for_each_element(const Reordering& order, int64_t size, Move move) {
  constexpr int64_t band = 16;
  const int64_t half = order.rows / 2;
  for (int64_t first = 0; first < size; first += order.size()) {
    for (int64_t top = 0; top < order.rows; top += band) {
      for (int64_t column = 0; column < order.columns; ++column) {
        for (int64_t row = top; row < std::min(order.rows, top + band); ++row) {
          const int64_t ours =
              (order.pairs ? row / 2 + row % 2 * half : row) * order.columns + column;
          const int64_t foreign =
              order.transposes ? column * order.rows + row : row * order.columns + column;
          for (int64_t i = 0; i < order.cell; ++i)
            move(first + ours * order.cell + i, first + foreign * order.cell + i);
        }
      }
    }
  }
}

// Where a tensor's elements are in one matrix or vector of ours.
struct Arrangement {
  std::vector<int64_t> shape;
  std::vector<ParameterRun> rows;
  Reordering order;
};

void arrange_recurrent(Layout layout, const RecurrentShape& heads, Arrangement& found) {
  std::vector<int64_t>& shape = found.shape;
  if (layout == Layout::convolution) shape.insert(shape.begin() + 1, 1);
  if (layout == Layout::column) shape.push_back(1);
  if (layout == Layout::norm_groups) shape = {heads.key_heads, shape[0] / heads.key_heads};
  if (layout == Layout::by_key_head) {
    shape[0] = found.rows[0].size + found.rows[1].size;
    found.rows = by_key_head(found.rows, heads);
  }
  if (layout == Layout::tiled_rows) found.rows = tiled(found.rows[0], heads);
  if (layout == Layout::tiled_columns) {
    found.order = {.rows = heads.key_heads,
                   .columns = heads.heads / heads.key_heads,
                   .transposes = true,
                   .cell = heads.value_dim,
                   .is_within_rows = true};
  }
}

class Lister {
 public:
  Lister(const ModelSpec& spec, const TensorNames& names) : spec_(spec), names_(names) {
    for (const ParameterInfo& info : spec.parameters) {
      std::string name = info.name;
      const std::string_view mixer = ".attention.";
      if (const size_t at = name.find(mixer);
          at != std::string::npos && recurrence_in(info.used_in - layer_unit(0)))
        name.replace(at, mixer.size(), ".recurrent.");
      by_name_[name] = &info;
    }
  }

  std::vector<ForeignTensor> list(Rows rows) {
    while (!rows.empty()) {
      const Rows alike = take_alike(rows, layer_mark);
      const int64_t layers = has(alike[0], layer_mark) ? std::ssize(spec_.blocks) : 1;
      for (int64_t layer = 0; layer < layers; ++layer) add_layer(alike, layer);
    }
    for (const ParameterInfo& info : spec_.parameters) {
      if (info.role == ParameterRole::base) check_coverage(info);
    }
    return std::move(tensors_);
  }

 private:
  [[nodiscard]] const RecurrentSpec* recurrence_in(int64_t layer) const {
    const std::optional<MixerSpec>& mixer = spec_.blocks[layer].mixer;
    return mixer ? std::get_if<RecurrentSpec>(&*mixer) : nullptr;
  }

  void add_layer(Rows rows, int64_t layer) {
    const auto* moe = std::get_if<MoeSpec>(&spec_.blocks[layer].feed_forward);
    while (!rows.empty()) {
      const Rows alike = take_alike(rows, expert_mark);
      const int64_t experts = moe && has(alike[0], expert_mark) ? moe->num_experts : 1;
      for (int64_t expert = 0; expert < experts; ++expert) {
        for (const TensorName& row : alike) add(row, layer, expert);
      }
    }
  }

  void arrange(Layout layout, int64_t row_size, Arrangement& found) const {
    if (layout != Layout::plain) {
      found.order = {layout == Layout::paired_in_heads ? spec_.model.head_dim : found.shape[0],
                     row_size, layout != Layout::transposed,
                     layout == Layout::transposed || layout == Layout::paired_transposed};
    }
    if (found.order.transposes) std::ranges::reverse(found.shape);
    if (found.rows.size() > 1) found.shape.insert(found.shape.begin(), std::ssize(found.rows));
  }

  void add(const TensorName& row, int64_t layer, int64_t expert) {
    const auto found = by_name_.find(fill_in(row.parameter, layer, expert));
    if (found == by_name_.end()) return;
    const ParameterInfo& info = *found->second;
    const std::vector<ParameterRun> parts = rows_of(info, row.part);
    if (parts.empty()) return;

    const bool of_experts = info.kind == ParameterKind::expert;
    const int64_t each = of_experts ? info.size() / info.shape[0] : info.size();
    const int64_t row_size = each / row_count(info);
    Arrangement one{{info.shape.begin() + (of_experts ? 1 : 0), info.shape.end()}, parts, {}};
    one.shape[0] = parts[0].size;
    if (row.layout >= Layout::convolution) {
      arrange_recurrent(row.layout, recurrence_in(layer)->shape, one);
    } else {
      arrange(row.layout, row_size, one);
    }
    const bool is_stacked = of_experts && !has(row, expert_mark) && !names_.is_dense;
    if (is_stacked) one.shape.insert(one.shape.begin(), info.shape[0]);

    ForeignTensor tensor{
        {names_.prefixes.applied_to(fill_in(row.foreign, layer, expert)), one.shape},
        &info,
        {},
        one.order,
        names_.adds_one_to_norms && info.is_zero_centered ? Coding::plus_one : row.coding};
    if (is_stacked && parts[0].size * row_size == each) {
      tensor.runs = {{0, info.size()}};
    } else {
      for (int64_t i = expert; i < (is_stacked ? info.shape[0] : expert + 1); ++i) {
        for (const auto& [start, size] : one.rows)
          tensor.runs.push_back({i * each + start * row_size, size * row_size});
      }
    }
    std::ranges::copy(tensor.runs, std::back_inserter(listed_[&info]));
    tensors_.push_back(std::move(tensor));
  }

  // Parts that only training uses come last, so the runs must tile a prefix of the parameter.
  void check_coverage(const ParameterInfo& info) {
    int64_t rows = 0;
    for (const ParameterPart& part : info.parts) rows += part.is_training_only ? 0 : part.rows;
    if (names_.is_dense && info.belongs_to_router) rows = 0;
    std::vector<ParameterRun>& runs = listed_[&info];
    std::ranges::sort(runs, {}, &ParameterRun::start);
    int64_t covered = 0;
    for (const ParameterRun& run : runs) covered = run.start == covered ? covered + run.size : -1;
    if (covered != info.size() / row_count(info) * rows) {
      fail("this family's tensor names do not cover ", info.name, " exactly once");
    }
  }

  const ModelSpec& spec_;
  const TensorNames& names_;
  std::map<std::string, const ParameterInfo*> by_name_;
  std::map<const ParameterInfo*, std::vector<ParameterRun>> listed_;
  std::vector<ForeignTensor> tensors_;
};

// `values` are in the file's order, and from element `start` of the parameter on.
std::string encode_piece(const ForeignTensor& tensor, std::span<const float> values, int64_t start,
                         const TensorSource* base) {
  const ElementType type = tensor.stored.type;
  const Reordering& order = tensor.reordering;
  std::string bytes(bytes_of(type, std::ssize(values)), '\0');
  const bool was_held =
      is_quantised(type) && base && base->read_blocks(tensor.parameter->name, type, start, bytes);
  if (!was_held || order.transposes) {  // which cuts the base's blocks apart
    encode_elements(values, type, bytes.data());
  } else if (order.pairs) {
    const std::string ours = bytes;
    const int64_t each = bytes_of(type, order.columns);
    for (int64_t row = 0; row * each < std::ssize(ours); ++row) {
      const int64_t target = row - row % order.rows + order.foreign_row(row % order.rows);
      ours.copy(&bytes[target * each], each, row * each);
    }
  }
  if (was_held) round_onto_blocks(values, type, tensor.parameter->name, start, bytes.data());
  if (first_damaged_block(bytes, type)) {
    reject(tensor.stored.name, " cannot be held in ", format_of(type).name,
           ": it has a value that is too large, or not finite. Choose another --dtype");
  }
  return bytes;
}

}  // namespace

void to_foreign_values(Coding coding, std::span<float> values) {
  if (coding == Coding::plain) return;
  for (float& value : values) value = coding == Coding::plus_one ? value + 1 : -std::exp(value);
}

void to_our_values(Coding coding, std::span<float> values) {
  if (coding == Coding::plain) return;
  for (float& value : values) value = coding == Coding::plus_one ? value - 1 : std::log(-value);
}

std::string Prefixes::applied_to(std::string name) const {
  const Prefixes usual;
  if (name.starts_with(usual.body)) return name.replace(0, usual.body.size(), body);
  if (name.starts_with(usual.head)) return name.replace(0, usual.head.size(), head);
  return name;
}

std::vector<float> Reordering::to_foreign(std::span<const float> blocks) const {
  std::vector<float> result(blocks.size());
  for_each_element(*this, std::ssize(blocks),
                   [&](int64_t ours, int64_t foreign) { result[foreign] = blocks[ours]; });
  return result;
}

std::vector<float> Reordering::to_ours(std::span<const float> blocks) const {
  std::vector<float> result(blocks.size());
  for_each_element(*this, std::ssize(blocks),
                   [&](int64_t ours, int64_t foreign) { result[ours] = blocks[foreign]; });
  return result;
}

std::string fill_in(std::string_view name, int64_t layer, int64_t expert) {
  std::string filled(name);
  for (const auto& [mark, number] : {std::pair{layer_mark, layer}, {expert_mark, expert}}) {
    const size_t at = filled.find(mark);
    if (at != std::string::npos) filled.replace(at, mark.size(), std::to_string(number));
  }
  return filled;
}

std::vector<ForeignTensor> list_foreign_tensors(const ModelSpec& spec, const TensorNames& names) {
  return Lister(spec, names).list(names.rows);
}

void write_tensor(const ForeignTensor& tensor, const TensorSource& weights, OutputFile& file,
                  const TensorSource* base) {
  const std::string& name = tensor.parameter->name;
  const int64_t block = tensor.reordering.size();
  const int64_t least = block > 0 ? block : tensor.parameter->shape.back();
  const int64_t piece = std::max<int64_t>(1, (1 << 20) / least) * least;
  std::vector<float> values;
  for (const auto& [start, size] : tensor.runs) {
    for (int64_t done = 0; done < size; done += piece) {
      values.resize(std::min(piece, size - done));
      weights.read(name, start + done, values);
      to_foreign_values(tensor.coding, values);
      round_without_bias(values, tensor.stored.type, name, start + done);
      if (block > 0) values = tensor.reordering.to_foreign(values);
      file.write(encode_piece(tensor, values, start + done, base));
    }
  }
}

}  // namespace conclave

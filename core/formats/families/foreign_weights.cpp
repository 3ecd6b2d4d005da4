#include "core/formats/families/foreign_weights.h"

#include "core/util/json.h"

namespace conclave {
namespace {

using Piece = ForeignWeights::Piece;

const Piece& piece_at(const std::vector<Piece>& pieces, int64_t start) {
  return *--std::ranges::upper_bound(pieces, start, {}, &Piece::start);
}

// Blocks run along rows, so they outlast a change in the order of rows, and no other.
bool is_all_in(const std::vector<Piece>& pieces, ElementType format) {
  return std::ranges::all_of(pieces, [&](const Piece& piece) {
    return piece.tensor->format == format && !piece.reordering.transposes;
  });
}

PublishedFormats formats_of(const ForeignWeights::Pieces& all) {
  PublishedFormats formats;
  for (const auto& [name, pieces] : all) {
    const std::optional<ElementType> format = pieces[0].tensor->format;
    if (format && is_all_in(pieces, *format)) formats[name] = *format;
  }
  return formats;
}

class ImportedWeights final : public TensorSource {
 public:
  ImportedWeights(ForeignWeights::Pieces pieces, std::shared_ptr<const TensorSource> fresh)
      : pieces_(std::move(pieces)), fresh_(std::move(fresh)), formats_(formats_of(pieces_)) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    const auto found = pieces_.find(name);
    const int64_t stored =
        found == pieces_.end() ? 0 : found->second.back().start + found->second.back().size;
    while (!out.empty() && start < stored) {
      const Piece& piece = piece_at(found->second, start);
      const int64_t count =
          read_some(piece, piece.offset + start - piece.start,
                    out.first(std::min(std::ssize(out), piece.start + piece.size - start)));
      to_our_values(piece.coding, out.first(count));
      start += count;
      out = out.subspan(count);
    }
    if (!out.empty()) fresh_->read(name, start, out);
  }

  bool read_blocks(const std::string& name, ElementType format, int64_t start,
                   std::span<char> out) const override {
    const auto found = formats_.find(name);
    if (found == formats_.end() || found->second != format) return false;
    while (!out.empty()) {
      const Piece& piece = piece_at(pieces_.at(name), start);
      int64_t at = piece.offset + start - piece.start;
      int64_t count =
          std::min(elements_in(format, std::ssize(out)), piece.start + piece.size - start);
      if (count <= 0) fail("a read of ", name, " is not of whole blocks within it");
      if (const Reordering& order = piece.reordering; order.pairs) {
        const int64_t row = at / order.columns % order.rows;
        count = std::min(count, order.columns - at % order.columns);
        at += (order.foreign_row(row) - row) * order.columns;
      }
      piece.tensor->read_blocks(at, out.first(bytes_of(format, count)));
      start += count;
      out = out.subspan(bytes_of(format, count));
    }
    return true;
  }

 private:
  // Returns how many elements it has read. A reordered block is read whole, and kept for the next
  // call.
  int64_t read_some(const Piece& piece, int64_t at, std::span<float> out) const {
    const int64_t size = piece.reordering.size();
    if (size == 0) {
      piece.tensor->read(at, out);
      return std::ssize(out);
    }
    if (const std::pair wanted{piece.tensor.get(), at / size}; kept_ != wanted) {
      std::vector<float> foreign(size);
      piece.tensor->read(at / size * size, foreign);
      block_ = piece.reordering.to_ours(foreign);
      kept_ = wanted;
    }
    const int64_t count = std::min(std::ssize(out), size - at % size);
    std::ranges::copy(std::span(block_).subspan(at % size, count), out.begin());
    return count;
  }

  ForeignWeights::Pieces pieces_;
  std::shared_ptr<const TensorSource> fresh_;
  PublishedFormats formats_;
  mutable std::pair<const WeightTensor*, int64_t> kept_;  // which block `block_` is
  mutable std::vector<float> block_;
};

}  // namespace

ForeignWeights::ForeignWeights(WeightTensors& tensors, const ModelSpec& spec,
                               const TensorNames& names, const Path& source) {
  for (const auto& [wanted, parameter, runs, reordering, coding] :
       list_foreign_tensors(spec, names)) {
    auto found = tensors.extract(wanted.name);
    if (!found) reject(source.string(), ": the tensor ", wanted.name, " is missing");
    const auto tensor = std::make_shared<const WeightTensor>(std::move(found.mapped()));
    if (tensor->shape != wanted.shape) {
      reject(tensor->file.string(), ": ", wanted.name, " has shape ", Json(tensor->shape),
             ", but config.json implies ", Json(wanted.shape));
    }
    for (int64_t offset = 0; const auto& [start, size] : runs) {
      pieces_[parameter->name].push_back({start, size, tensor, offset, reordering, coding});
      offset += size;
    }
  }
  for (auto& [name, pieces] : pieces_) std::ranges::sort(pieces, {}, &Piece::start);
}

std::shared_ptr<const PublishedFormats> ForeignWeights::formats() const {
  auto formats = std::make_shared<const PublishedFormats>(formats_of(pieces_));
  return formats->empty() ? nullptr : formats;
}

std::shared_ptr<const TensorSource> ForeignWeights::with(
    std::shared_ptr<const TensorSource> fresh) const {
  return std::make_shared<ImportedWeights>(pieces_, std::move(fresh));
}

}  // namespace conclave

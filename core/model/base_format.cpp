#include "core/model/base_format.h"

#include <set>

#include "core/elements/elements.h"
#include "core/model/spec.h"
#include "core/util/error.h"

namespace conclave {
namespace {

// The format that lora.base_format asks for, whatever the matrix's width. Errors in the embeddings
// and the head cost most, so they keep 8 bits, or all 16 if some of their rows are trained.
std::optional<ElementType> asked_for(BaseFormat asked, const ParameterInfo& info) {
  if (asked == BaseFormat::automatic || asked == BaseFormat::bf16) return {};
  if (info.role != ParameterRole::base || !info.trained_rows.empty()) return {};
  if (info.name == "token_embedding" || info.name == "head") return ElementType::q8_0;
  if (!info.is_projection) return {};
  if (asked == BaseFormat::q8_0) return ElementType::q8_0;
  return asked == BaseFormat::q4_k ? ElementType::q4_k : ElementType::mxfp4;
}

// The number of weights in each format, the largest first.
std::vector<std::pair<ElementType, int64_t>> count_by_format(const Catalogue& catalogue) {
  std::map<ElementType, int64_t> counts;
  for (const ParameterInfo& info : catalogue) {
    if (info.format) counts[*info.format] += info.size();
  }
  std::vector<std::pair<ElementType, int64_t>> sorted(counts.begin(), counts.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& entry) { return entry.second; });
  return sorted;
}

class HeldWeights final : public TensorSource {
 public:
  HeldWeights(std::shared_ptr<const TensorSource> source, const Config& config)
      : source_(std::move(source)), spec_(config) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    const ParameterInfo& info = find_parameter(spec_.parameters, name);
    if (!info.format || info.is_published) return source_->read(name, start, out);
    const int64_t block = format_of(*info.format).block;
    const int64_t first = start / block * block;
    std::vector<float> values(round_up(start + std::ssize(out), block) - first);
    std::string bytes(bytes_of(*info.format, std::ssize(values)), '\0');
    read_quantised(*source_, info, first, bytes);
    decode_elements(bytes.data(), *info.format, values);
    std::copy_n(values.begin() + (start - first), out.size(), out.begin());
  }

  bool read_blocks(const std::string& name, ElementType format, int64_t start,
                   std::span<char> out) const override {
    const ParameterInfo& info = find_parameter(spec_.parameters, name);
    if (!info.format) return source_->read_blocks(name, format, start, out);
    if (info.format == format) read_quantised(*source_, info, start, out);
    return info.format == format;
  }

 private:
  std::shared_ptr<const TensorSource> source_;
  ModelSpec spec_;
};

}  // namespace

void assign_formats(const LoraConfig& lora, Catalogue& catalogue) {
  if (lora.base_format == BaseFormat::bf16) return;
  for (ParameterInfo& info : catalogue) {
    const auto take = [&](ElementType format) {
      if (!info.format && info.shape.back() % format_of(format).block == 0) info.format = format;
    };
    if (lora.published && info.is_projection && lora.published->contains(info.name)) {
      take(lora.published->at(info.name));
      info.is_published = info.format.has_value();
    }
    if (const std::optional<ElementType> asked = asked_for(lora.base_format, info)) {
      take(*asked);
      take(ElementType::q8_0);
    }
  }
}

std::string name_formats(const Catalogue& catalogue) {
  std::string names;
  for (const auto& [format, count] : count_by_format(catalogue))
    names += concat(names.empty() ? "" : " and ", format_of(format).name);
  return names.empty() ? "bf16" : names;
}

std::vector<std::string> describe_formats(const LoraConfig& lora, const Catalogue& catalogue) {
  std::string amounts;
  for (const auto& [format, count] : count_by_format(catalogue)) {
    amounts += concat(amounts.empty() ? "" : ", ", with_commas(count), " weights in ",
                      format_of(format).name, " (", as_bytes(bytes_of(format, count)), ")");
  }
  std::set<std::string> misfits;
  for (const ParameterInfo& info : catalogue) {
    const bool came_quantised = lora.published && lora.published->contains(info.name) &&
                                lora.base_format != BaseFormat::bf16;
    const std::optional<ElementType> asked =
        came_quantised ? lora.published->at(info.name) : asked_for(lora.base_format, info);
    if (!asked || asked == info.format) continue;
    misfits.insert(
        concat("rows of ", info.shape.back(), " are not whole blocks of ", format_of(*asked).name,
               ", so they ",
               info.format ? concat("take ", format_of(*info.format).name) : "are not quantised"));
  }
  std::vector<std::string> lines(misfits.begin(), misfits.end());
  if (!amounts.empty()) lines.insert(lines.begin(), amounts);
  return lines;
}

void read_quantised(const TensorSource& source, const ParameterInfo& info, int64_t start,
                    std::span<char> out) {
  const ElementFormat& format = format_of(info.format.value());
  if (source.read_blocks(info.name, format.type, start, out)) return;
  if (info.is_published) fail(info.name, " is no longer in its publisher's ", format.name);
  std::vector<float> values(elements_in(format.type, std::ssize(out)));
  source.read(info.name, start, values);
  encode_elements(values, format.type, out.data());
  if (const auto damaged = first_damaged_block({out.data(), out.size()}, format.type)) {
    reject("row ", (start + *damaged * format.block) / info.shape.back(), " of ", info.name,
           " cannot be held in ", format.name, ": it has a value that is too large, or not finite");
  }
}

std::shared_ptr<const TensorSource> as_held(std::shared_ptr<const TensorSource> source,
                                            const Config& config) {
  return std::make_shared<HeldWeights>(std::move(source), config);
}

}  // namespace conclave

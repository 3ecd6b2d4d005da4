#include "core/formats/hugging_face/quantization.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <memory>
#include <set>

#include "core/elements/elements.h"

namespace conclave {
namespace {

using nlohmann::json;

constexpr int64_t largest_group = 1 << 20;

// Each entry is a regular expression, or a name that also stands for the modules within it and for
// those whose names end in it. One that is neither matches nothing.
class ModuleList {
 public:
  void add(const ConfigFile& section, const std::string& key) {
    const json list = section.get(key, json::array());
    if (!list.is_array()) section.unsupported(key, list);
    for (const json& entry : list) {
      if (!entry.is_string()) section.unsupported(key, list);
      const auto text = entry.get<std::string>();
      if (text.starts_with("re:")) {
        add_pattern(text.substr(3));
      } else if (text.find_first_of("*+?[(|\\^$") != std::string::npos) {
        add_pattern(concat("(?:", text, R"()(?:(?<=\.)|(?=\.|$)))"));
      } else {
        names_.insert(text);
      }
    }
  }

  [[nodiscard]] bool has(const std::string& module) const {
    if (names_.contains(module)) return true;
    for (size_t dot = module.find('.'); dot != std::string::npos; dot = module.find('.', dot + 1)) {
      if (names_.contains(module.substr(0, dot)) || names_.contains(module.substr(dot + 1)))
        return true;
    }
    const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                                  pcre2_match_data_free);
    return std::ranges::any_of(patterns_, [&](const auto& pattern) {
      return pcre2_match(pattern.get(), reinterpret_cast<PCRE2_SPTR>(module.data()), module.size(),
                         0, PCRE2_ANCHORED, match.get(), nullptr) >= 0;
    });
  }

 private:
  void add_pattern(const std::string& pattern) {
    const std::string bounded = "(*LIMIT_MATCH=10000)" + pattern;
    int status = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(bounded.data()), bounded.size(),
                                     0, &status, &offset, nullptr);
    if (code) patterns_.emplace_back(code, pcre2_code_free);
  }

  std::set<std::string> names_;
  std::vector<std::shared_ptr<pcre2_code>> patterns_;
};

// Any other key must be off: null, false or empty.
void allow_only(const ConfigFile& parent, const std::string& name,
                const std::set<std::string>& keys) {
  const json fields = parent.get(name, json::object());
  for (const auto& [key, value] : fields.items()) {
    if (!keys.contains(key) && !value.empty() && value != false)
      parent.section(name).unsupported(key, value);
  }
}

// The key may be left out.
void expect_one_of(const ConfigFile& section, const std::string& key,
                   std::initializer_list<const char*> values) {
  const json value = section.get(key);
  if (!value.is_null() &&
      std::ranges::none_of(values, [&](const char* one) { return value == one; }))
    section.unsupported(key, value);
}

// How activations are quantised is a server's affair, and does not change the weights.
Quantization read_fp8_settings(const ConfigFile& section) {
  expect_one_of(section, "fmt", {"e4m3", "float8_e4m3fn"});
  expect_one_of(section, "scale_fmt", {"float", "ue8m0"});
  section.require("activation_scheme", "dynamic");
  section.require("expert_dtype", "fp8");
  const json block = section.get("weight_block_size");
  const auto is_size = [](const json& size) {
    return size.is_number_integer() && size >= 1 && size <= largest_group;
  };
  if (!block.is_array() || block.size() != 2 || !std::ranges::all_of(block, is_size))
    section.unsupported("weight_block_size", block);
  return {Quantization::Method::block_fp8, block[0], block[1], {}};
}

// Returns the size of its groups.
int64_t read_int4_scheme(const ConfigFile& groups, const std::string& name) {
  const ConfigFile group = groups.section(name);
  group.require("format", "pack-quantized");
  allow_only(groups, name, {"format", "targets", "weights"});
  const ConfigFile weights = group.section("weights");
  if (weights.get("num_bits") != 4) weights.unsupported("num_bits", weights.get("num_bits"));
  weights.require("type", "int");
  weights.require("symmetric", true);
  weights.require("strategy", "group");
  expect_one_of(weights, "actorder", {"weight", "static"});  // these leave the columns in order
  allow_only(group, "weights",
             {"num_bits", "type", "symmetric", "strategy", "actorder", "group_size", "observer",
              "observer_kwargs", "scale_dtype", "zp_dtype"});
  return weights.whole("group_size", 1, largest_group);
}

Quantization read_int4_settings(const ConfigFile& section, ModuleList& targets) {
  if (section.get("format") != "pack-quantized")
    section.unsupported("format", section.get("format"));
  section.require("quantization_status", "compressed");
  const ConfigFile groups = section.section("config_groups");
  const json listed = section.get("config_groups", json::object());
  std::set<int64_t> sizes;
  for (const auto& [name, fields] : listed.items()) {
    sizes.insert(read_int4_scheme(groups, name));
    targets.add(groups.section(name), "targets");
  }
  if (sizes.size() != 1) reject(groups.source(), " must have one group_size, in all its groups");
  return {Quantization::Method::int4, 1, *sizes.begin(), {}};
}

}  // namespace

std::optional<ElementType> Quantization::format_for(int64_t width) const {
  if (method == Method::none) return {};
  const ElementType type = method == Method::block_fp8 ? ElementType::block_fp8
                           : method == Method::mxfp4   ? ElementType::mxfp4
                                                       : ElementType::int4;
  const int64_t block = conclave::format_of(type).block;
  if (width % block != 0 || block_columns % block != 0) return {};
  return type;
}

std::optional<ElementType> Quantization::format_of(const std::string& name, int64_t width) const {
  if (method == Method::none || (method == Method::mxfp4 && !name.ends_with("_blocks"))) return {};
  const std::string module = name.substr(0, name.rfind('.'));
  if (module.ends_with("lm_head") || module.ends_with("embed_tokens") || !converts(module))
    return {};
  return format_for(width);
}

Quantization read_quantization(const ConfigFile& file) {
  const std::string name = "quantization_config";
  if (file.get(name).is_null()) return {};
  const ConfigFile section = file.section(name);
  const json method = section.get("quant_method");
  Quantization quantization;
  ModuleList targets;
  if (method == "mxfp4") {
    quantization = {Quantization::Method::mxfp4, 1, 32, {}};
    allow_only(file, name, {"quant_method", "modules_to_not_convert", "dequantize"});
  } else if (method == "fp8") {
    quantization = read_fp8_settings(section);
    allow_only(file, name,
               {"quant_method", "modules_to_not_convert", "ignored_layers", "dequantize", "fmt",
                "scale_fmt", "activation_scheme", "expert_dtype", "weight_block_size"});
  } else if (method == "compressed-tensors") {
    quantization = read_int4_settings(section, targets);
    allow_only(file, name,
               {"quant_method", "format", "quantization_status", "config_groups", "ignore",
                "version", "global_compression_ratio"});
  } else {
    reject(section.source(), ": quant_method is ", method.dump().substr(0, 200),
           ". Conclave reads block FP8, MXFP4 and compressed-tensors' int4; use the model's ",
           "unquantised release");
  }
  ModuleList ignored;
  for (const char* key : {"modules_to_not_convert", "ignored_layers", "ignore"})
    ignored.add(section, key);
  const bool takes_all = method != "compressed-tensors" || targets.has("Linear");
  quantization.converts = [=](const std::string& module) {
    return (takes_all || targets.has(module)) && !ignored.has(module);
  };
  return quantization;
}

}  // namespace conclave

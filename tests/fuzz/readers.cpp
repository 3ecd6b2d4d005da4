// libFuzzer's entry to the readers of files; scripts/fuzz builds and runs it. An input is several
// files with a separator between them. Refusing it with an InputError is fine; nothing else is.

#include <zlib.h>

#include <cstdlib>
#include <functional>

#include "core/chat/conversation_encoder.h"
#include "core/chat/jinja/from_json.h"
#include "core/chat/jinja/template.h"
#include "core/data/text/input_files.h"
#include "core/data/text/json_line.h"
#include "core/data/tokens/shards.h"
#include "core/formats/checkpoint.h"
#include "core/formats/gguf/gguf.h"
#include "core/formats/hugging_face/import.h"
#include "core/formats/peft/read.h"
#include "core/tokenizer/encoder.h"
#include "core/tokenizer/files/hf_metadata.h"
#include "core/tokenizer/files/tokenizer_files.h"
#include "core/tokenizer/unicode.h"
#include "core/util/json.h"
#include "launch/config/print.h"
#include "launch/config/resolve.h"
#include "launch/config/warnings.h"

namespace conclave {
namespace {

const Path& folder() {
  static const Path path = std::getenv("FUZZ_FOLDER");
  return path;
}

std::string_view take_part(std::string_view& input) {
  constexpr std::string_view separator = "<FILE>";
  const std::string_view part = input.substr(0, input.find(separator));
  input.remove_prefix(std::min(input.size(), part.size() + separator.size()));
  return part;
}

// Writes the input's parts under these names, and removes any file that it has no part for.
void lay_out(std::string_view input, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const std::string_view part = take_part(input);
    std::filesystem::remove(folder() / name);
    if (!part.empty()) OutputFile(folder() / name).write(part);
  }
}

void read_all(const TensorSource& source, const std::string& name, int64_t size) {
  std::vector<float> values(std::min<int64_t>(size, 4096));
  source.read(name, size - std::ssize(values), values);
}

// The parts after the first are overrides.
void configuration(std::string_view input) {
  Settings settings = parse_settings(std::string(take_part(input)), "input");
  while (!input.empty()) apply_override(settings, std::string(take_part(input)));
  const Config config = resolve(settings);
  warnings_about_settings(settings, config);
  warnings_about_schedule(config);
  if (to_json(resolve(parse_settings(to_yaml(config), "copy"))) != to_json(config)) std::abort();
}

void token_file(std::string_view input) {
  lay_out(input, {"tokens.bin", "tokens.idx"});
  std::ignore = TokenFile(folder() / "tokens.bin").looks_32_bit();
  const TokenType type = input.size() % 3 == 0 ? TokenType::uint32 : TokenType::automatic;
  Corpus({folder() / "tokens.bin"}, type).check_ids(1000);
}

void documents(std::string_view input) {
  static const SharedTokenizer tokenizer = bytes_tokenizer();
  struct Idle final : DocumentWorker {
    void work(const std::vector<Passage>& /*passages*/) override {}
    void deliver(const ReadingProgress& /*progress*/) override {}
  };
  // Long lines are read in another way, and no input is that long by itself.
  std::string expanded(input);
  if (const size_t at = input.find("<LONG>"); at != std::string_view::npos)
    expanded.insert(at, 2'100'000, ' ');
  lay_out(expanded, {"lines.jsonl", "text"});
  read_documents(find_inputs(folder() / "{lines.jsonl,text}", "input").documents,
                 {.skips_malformed_lines = true, .threads = 1}, tokenizer,
                 [] { return std::make_unique<Idle>(); });
}

// Whatever nlohmann-json reads must come out the same.
void json_line(std::string_view input) {
  const JsonLine ours = scan_json_line(input, "text");
  const std::string text = unescape_json(ours.field);
  if (find_invalid_utf8(text) != std::string::npos) std::abort();
  const bool is_line = input.find_first_of(std::string_view("\n\0", 2)) == std::string_view::npos;
  if (!is_line || without_bom(input) != input) return;
  with_json(input, "input", [&](const nlohmann::json& theirs) {
    if (theirs.is_object() != ours.fault.empty()) std::abort();
    const bool has_text = theirs.contains("text") && theirs["text"].is_string();
    if (has_text ? theirs["text"] != text : ours.field.data() != nullptr) std::abort();
  });
}

void tokenizer(std::string_view input) {
  lay_out(input, {"tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt",
                  "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
                  "config.json", "generation_config.json", "tiktoken.model"});
  const SharedTokenizer loaded = load_model_tokenizer(folder());
  std::ignore = HfMetadata::of(*loaded).stop_tokens();
  std::ignore = HfMetadata::of(*loaded).context_length();
  const auto ids_of = [](const SharedTokenizer& one) {
    std::vector<int32_t> ids;
    Encoder(one).encode("ab  abba\nb<|endoftext|>e\u0301", ids);
    return ids;
  };
  if (ids_of(loaded) !=
      ids_of(restore_tokenizer(loaded->json(), tokenizer_record(*loaded), "copy")))
    std::abort();
}

// A pattern and a text.
void split_pattern(std::string_view input) {
  if (find_invalid_utf8(input) != std::string::npos) return;
  const Splitter splitter(std::string(take_part(input)), "input");
  std::vector<std::string_view> words;
  splitter.split(input, words);
}

// A template and a row. The row is first the template's variables, within a budget small enough for
// a fuzzer. Only a template that keeps to that is given to the encoder, whose bounds are far wider.
void chat_template(std::string_view input) {
  const std::string source(take_part(input));
  const jinja::Template parsed(source, "input");
  const Json row = with_json<Json>(input, "row", [](const Json& json) { return json; });
  jinja::Inputs inputs{{}, [](const std::string& format) { return format; }};
  for (const auto& [name, value] : row.items())
    inputs.variables[name] = jinja::value_from_json(value);
  jinja::Budget budget(20'000);
  if (find_invalid_utf8(parsed.render(inputs, budget)) != std::string::npos) std::abort();

  Vocabulary vocabulary = Vocabulary::of_bytes();
  vocabulary.tokens.emplace_back("<e>");
  vocabulary.added.push_back({.id = 257, .is_special = true, .after_normalizing = false});
  HfMetadata metadata;
  metadata.tokenizer["chat_template"] = source;
  ConversationEncoder encoder(std::make_shared<Tokenizer>(vocabulary, "", "input", metadata.dump()),
                              "2024-02-29");
  for (const Example& example : encoder.encode(row, "row")) {
    if (example.tokens.size() != example.is_trained.size()) std::abort();
  }
}

// The manifest's own checksum is put right, or the fuzzer would never get past it.
void checkpoint(std::string_view input) {
  lay_out(input, {"manifest.json", "weights-00000.safetensors"});
  OutputFile(folder() / "tokenizer.json").write(read_file(folder() / "../tokenizer.json", 1 << 20));
  with_json_file<Json>(folder() / "manifest.json", [](Json fields) {
    fields.erase("crc32");
    const std::string text = fields.dump();
    fields["crc32"] = crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size());
    OutputFile(folder() / "manifest.json").write(fields.dump());
  });
  const Checkpoint opened(folder());
  for (const auto& [name, shape] : opened.manifest().shapes)
    read_all(opened, name, StoredTensor{name, shape}.size());
}

void hugging_face(std::string_view input) {
  lay_out(input, {"config.json", "model.safetensors", "model.safetensors.index.json"});
  const HuggingFaceSettings settings(folder() / "config.json");
  Config config = settings.config;
  config.train.micro_batch_size = 1;
  resolve(parse_settings(to_json(config), "config.json"));
  const HuggingFaceModel model(folder(), settings);
  const Catalogue catalogue = ModelSpec(settings.config).parameters;
  const auto weights = model.weights.with(std::make_shared<RandomWeights>(catalogue, 1));
  for (const ParameterInfo& info : catalogue) read_all(*weights, info.name, info.size());
  if (const auto formats = model.weights.formats()) {
    for (const auto& [name, format] : *formats) {
      std::string blocks(bytes_of(format, find_parameter(catalogue, name).size()), '\0');
      weights->read_blocks(name, format, 0, blocks);
      if (first_damaged_block(blocks, format)) std::abort();
    }
  }
}

void peft(std::string_view input) {
  lay_out(input, {"config.json", adapter_config_file, adapter_weights_file});
  const HuggingFaceSettings base(folder() / "config.json");
  Config config = base.config;
  config.train.micro_batch_size = 1;
  resolve(parse_settings(to_json(config), "config.json"));
  if (ModelSpec(config).counts().total > 100'000) return;  // it has no files to bound its size
  const PeftAdapter adapter(folder(), PeftSettings(folder() / adapter_config_file), config,
                            *base.family);
  const Catalogue catalogue = ModelSpec(adapter.config()).parameters;
  const auto weights = adapter.merge(std::make_shared<RandomWeights>(catalogue, 1));
  for (const ParameterInfo& info : catalogue)
    read_all(*weights, info.name, std::min<int64_t>(info.size(), 100'000));
}

void gguf(std::string_view input) {
  lay_out(input, {"model.gguf"});
  for (const auto& [name, tensor] : open_gguf_tensors(folder() / "model.gguf")) {
    const int64_t size = StoredTensor{name, tensor.shape}.size();
    std::vector<float> values(std::min<int64_t>(size, 300));
    tensor.read(size - std::ssize(values), values);
  }
}

}  // namespace
}  // namespace conclave

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace conclave;
  static const auto reader = std::map<std::string, void (*)(std::string_view)>{
      {"configuration", configuration},
      {"token_file", token_file},
      {"documents", documents},
      {"json_line", json_line},
      {"tokenizer", tokenizer},
      {"split_pattern", split_pattern},
      {"chat_template", chat_template},
      {"checkpoint", checkpoint},
      {"hugging_face", hugging_face},
      {"peft", peft},
      {"gguf", gguf}}.at(std::getenv("FUZZ_READER"));
  try {
    reader({data, size});
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}

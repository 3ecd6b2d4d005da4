// libFuzzer's entry to the readers of files; scripts/fuzz builds and runs it. An input is several
// files with a separator between them. Refusing it with an InputError is fine; nothing else is.

#include <zlib.h>

#include <cstdlib>
#include <functional>

#include "core/data/shards.h"
#include "core/formats/checkpoint.h"
#include "core/formats/gguf.h"
#include "core/formats/hugging_face_import.h"
#include "core/tokenizer/encoder.h"
#include "core/tokenizer/tokenizer_files.h"
#include "core/util/json.h"
#include "launch/config/print.h"
#include "launch/config/resolve.h"

namespace conclave {
namespace {

const Path& folder() {
  static const Path path = std::getenv("FUZZ_FOLDER");
  return path;
}

// Writes the input's parts under these names, and removes any file that it has no part for.
void lay_out(std::string_view input, std::initializer_list<const char*> names) {
  constexpr std::string_view separator = "<FILE>";
  for (const char* name : names) {
    const std::string_view part = input.substr(0, input.find(separator));
    std::filesystem::remove(folder() / name);
    if (!part.empty()) OutputFile(folder() / name).write(part);
    input.remove_prefix(std::min(input.size(), part.size() + separator.size()));
  }
}

void read_all(const TensorSource& source, const std::string& name, int64_t size) {
  std::vector<float> values(std::min<int64_t>(size, 4096));
  source.read(name, size - std::ssize(values), values);
}

void configuration(std::string_view input) {
  const Config config = resolve(parse_settings(std::string(input), "input"));
  if (to_json(resolve(parse_settings(to_yaml(config), "copy"))) != to_json(config)) std::abort();
}

void token_file(std::string_view input) {
  lay_out(input, {"tokens.bin", "tokens.idx"});
  Corpus({folder() / "tokens.bin"}).check_ids(1000);
}

void documents(std::string_view input) {
  static const SharedTokenizer tokenizer = bytes_tokenizer();
  struct Idle final : DocumentWorker {
    void work(const std::vector<Passage>& /*passages*/) override {}
    void deliver(const ReadingProgress& /*progress*/) override {}
  };
  lay_out(input, {"lines.jsonl", "text"});
  read_documents({folder() / "lines.jsonl", folder() / "text"},
                 {.skips_malformed_lines = true, .threads = 1}, tokenizer,
                 [] { return std::make_unique<Idle>(); });
}

void tokenizer(std::string_view input) {
  lay_out(input, {"tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"});
  std::vector<int32_t> ids;
  Encoder(load_tokenizer(folder())).encode("ab  abba\nb<|endoftext|>e\u0301", ids);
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
  const HuggingFaceModel model(folder());
  const Catalogue catalogue = list_parameters(model.model(), model.moe());
  const auto weights = model.weights(std::make_shared<RandomWeights>(catalogue, 1));
  for (const ParameterInfo& info : catalogue) read_all(*weights, info.name, info.size());
}

void gguf(std::string_view input) {
  lay_out(input, {"model.gguf"});
  read_gguf_header(folder() / "model.gguf");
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
      {"tokenizer", tokenizer},
      {"checkpoint", checkpoint},
      {"hugging_face", hugging_face},
      {"gguf", gguf}}.at(std::getenv("FUZZ_READER"));
  try {
    reader({data, size});
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}

#include "core/formats/checkpoint.h"

#include <zlib.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <iomanip>

#include "core/optim/optimizer.h"
#include "core/tokenizer/files/tokenizer_files.h"
#include "core/util/json.h"
#include "core/util/random.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

constexpr const char* format_name = "conclave-checkpoint";
constexpr const char* draft_extension = ".partial";

uint32_t extend_crc(uint32_t crc, std::string_view bytes) {
  return crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

// A network file system may deny for a while that a file exists, so its folder is listed too.
void read_stored(const std::function<void()>& action) {
  with_retries([&] {
    try {
      action();
    } catch (const BadPath& error) {
      if (error.code == std::errc::no_such_file_or_directory &&
          std::none_of(fs::directory_iterator(error.path.parent_path()), {},
                       [&](const Path& one) { return one.filename() == error.path.filename(); })) {
        reject(error.path.string(), ": this file is missing");
      }
      fail_to("read", error.path, error.code);
    }
  });
}

// A sum with a term for each element, so that slices can be digested apart.
uint64_t digest_of(const Slice& slice, const float* values) {
  const uint64_t key = hash_text(0, slice.tensor);
  uint64_t sum = 0;
  for (int64_t i = 0; i < slice.size; ++i) {
    sum += random_bits(random_bits(key, slice.start + i), std::bit_cast<uint32_t>(values[i]));
  }
  return sum;
}

// As text, since many readers of JSON round numbers past 53 bits.
std::string in_hex(uint64_t value) {
  return concat(std::hex, std::setfill('0'), std::setw(16), value);
}

uint64_t from_hex(const std::string& text) { return std::strtoull(text.c_str(), nullptr, 16); }

Json files_to_json(const std::vector<CheckpointFile>& files) {
  Json list = Json::array();
  for (const CheckpointFile& file : files) {
    Json slices = Json::array();
    for (const Slice& slice : file.slices) {
      slices.push_back({{"tensor", slice.tensor}, {"start", slice.start}, {"size", slice.size}});
    }
    list.push_back({{"name", file.name},
                    {"holds", file.is_optimizer_state ? "optimizer" : "weights"},
                    {"bytes", file.bytes},
                    {"crc32", file.crc32},
                    {"digest", in_hex(file.digest)},
                    {"slices", slices}});
  }
  return list;
}

std::vector<CheckpointFile> files_from_json(const Json& list) {
  std::vector<CheckpointFile> files;
  for (const Json& entry : list) {
    files.push_back({entry.at("name"),
                     entry.at("holds") == "optimizer",
                     {},
                     whole_number(entry.at("bytes")),
                     static_cast<uint32_t>(whole_number(entry.at("crc32"))),
                     from_hex(entry.at("digest"))});
    for (const Json& slice : entry.at("slices")) {
      files.back().slices.push_back(
          {slice.at("tensor"), whole_number(slice.at("start")), whole_number(slice.at("size"))});
    }
  }
  return files;
}

SharedTokenizer read_tokenizer(const Path& path, const Json& record) {
  std::string text = read_file(path, largest_json_file);
  if (record.at("crc32") != extend_crc(0, text)) {
    reject(path.string(), ": this file is corrupt: its checksum is wrong");
  }
  try {
    return restore_tokenizer(std::move(text), record.dump(), path.string());
  } catch (const InputError& error) {
    throw NewerFormat(error.what());  // the bytes are the ones that were written
  }
}

Json data_to_json(const Manifest& manifest) {
  const auto describe = [](const DataIdentity& identity) {
    return Json{{"tokens", identity.tokens}, {"checksum", in_hex(identity.checksum)}};
  };
  Json sources = Json::array();
  for (const SourceRecord& source : manifest.data.sources) {
    sources.emplace_back(describe(source.identity))
        .update(Json::parse(to_line({{"path", source.path},
                                     {"weight", source.weight},
                                     {"start", source.start},
                                     {"order", source.order}})));
  }
  return {{"sequences", manifest.progress.sequences},
          {"unfilled", manifest.progress.unfilled},
          {"sampled", manifest.progress.sampled},
          {"mix_start", manifest.data.mix_start},
          {"sources", sources},
          {"validation", describe(manifest.data.validation)}};
}

DataRecord data_from_json(const Path& path, const Json& fields) {
  if (!fields.contains("sources")) return {};
  const auto identity = [](const Json& entry) {
    return DataIdentity{whole_number(entry.at("tokens")), from_hex(entry.at("checksum"))};
  };
  DataRecord record{whole_number(fields.at("mix_start")), {}, identity(fields.at("validation"))};
  bool is_possible = record.mix_start <= whole_number(fields.at("sequences"));
  for (const Json& entry : fields["sources"]) {
    record.sources.push_back({entry.at("path"), identity(entry), entry.at("weight"),
                              whole_number(entry.at("start")), whole_number(entry.at("order"))});
    is_possible &= record.sources.back().weight >= 0 && record.sources.back().weight <= 1e30;
  }
  if (!is_possible) reject(path.string(), ": the manifest's position in the data is impossible");
  return record;
}

Manifest parse_manifest(const Path& path, const Json& fields) {
  if (fields.at("format") != format_name) reject(path.string(), ": not a Conclave checkpoint");
  if (const int64_t version = whole_number(fields.at("version")); version > checkpoint_version) {
    throw NewerFormat(concat(path.string(), ": this checkpoint has format version ", version,
                             ", and this program reads up to ", checkpoint_version,
                             "; use a newer Conclave"));
  }
  Json covered = fields;
  covered.erase("crc32");
  if (fields.at("crc32") != extend_crc(0, covered.dump())) {
    reject(path.string(), ": the manifest is damaged: its checksum does not match");
  }
  Manifest manifest{
      .progress = {whole_number(fields.at("step")), whole_number(fields.at("data").at("sequences")),
                   whole_number(fields.at("data").value("unfilled", Json(0U))),
                   whole_number(fields.at("data").value("sampled", Json(0U)))},
      .config_json = fields.at("config").dump(),
      .tokenizer = read_tokenizer(path.parent_path() / "tokenizer.json", fields.at("tokenizer")),
      .files = files_from_json(fields.at("files")),
      .data = data_from_json(path, fields.at("data"))};
  if (fields.contains("base"))
    manifest.base = {fields["base"].at("location"), fields["base"].at("digest"),
                     fields["base"].value("unbiased", false), fields["base"].value("format", "")};
  for (const Json& owners : fields.at("placement")) {
    manifest.placement.push_back(whole_numbers(owners));
  }
  if (fields.contains("copies")) manifest.copies = whole_numbers(fields["copies"]);
  manifest.teacher_digest = fields.value("teacher_digest", "");
  for (const auto& [name, shape] : fields.at("parameters").items()) {
    manifest.shapes[name] = whole_numbers(shape);
    if (!StoredTensor{name, manifest.shapes[name]}.has_possible_shape()) {
      reject(path.string(), ": ", name, " has an impossible shape");
    }
  }
  return manifest;
}

Manifest read_manifest(const Path& path) {
  Manifest manifest;
  const auto parse = [&](const Json& fields) { return parse_manifest(path, fields); };
  read_stored([&] { manifest = with_json_file<Json>(path, parse); });
  return manifest;
}

// AdamW, if the configuration names none that is known.
const Optimizer& optimizer_of(const Manifest& manifest, const Path& folder) {
  const std::string name = with_json(manifest.config_json, folder.string(), [](const auto& config) {
    return config.value(nlohmann::json::json_pointer("/optimizer/name"), "");
  });
  const std::vector<std::string_view> names = optimizer_names();
  const auto found = std::ranges::find(names, name);
  return optimizer_named(found == names.end() ? OptimizerName::adamw
                                              : static_cast<OptimizerName>(found - names.begin()));
}

std::vector<Path> checkpoint_entries(const Path& run) {
  const Path folder = run / "checkpoints";
  std::vector<Path> entries;
  with_retries([&] {
    if (fs::is_directory(folder)) entries = {fs::directory_iterator(folder), {}};
  });
  return entries;
}

}  // namespace

std::string Slice::key() const { return concat(tensor, "[", start, ":", start + size, "]"); }

std::string Manifest::digest() const {
  uint64_t sum = 0;
  for (const CheckpointFile& file : files) sum += file.digest;
  return in_hex(sum);
}

std::map<std::string, std::vector<int64_t>> stored_shapes(const Config& config) {
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const ModelSpec spec(config); const ParameterInfo& info : spec.parameters) {
    if (!info.is_frozen) shapes[info.name] = info.shape;
  }
  return shapes;
}

void write_checkpoint_file(const Path& folder, CheckpointFile& file,
                           const std::vector<SliceReader>& readers) {
  constexpr int64_t piece_size = int64_t{1} << 18;
  file = {file.name, file.is_optimizer_state, file.slices};
  OutputFile output(folder / file.name);
  const auto append = [&](std::string_view bytes) {
    output.write(bytes);
    file.bytes += std::ssize(bytes);
    file.crc32 = extend_crc(file.crc32, bytes);
  };
  std::vector<StoredTensor> tensors;
  tensors.reserve(file.slices.size());
  for (const Slice& slice : file.slices) tensors.push_back({slice.key(), {slice.size}});
  append(safetensors_header(tensors));
  std::vector<float> piece;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Slice& slice = file.slices[i];
    for (int64_t done = 0; done < slice.size; done += piece_size) {
      piece.resize(std::min(piece_size, slice.size - done));
      readers[i](done, piece);
      append(std::string_view(reinterpret_cast<const char*>(piece.data()), 4 * piece.size()));
      if (file.is_optimizer_state) continue;
      file.digest += digest_of({slice.tensor, slice.start + done, std::ssize(piece)}, piece.data());
    }
  }
  output.sync();
}

void write_manifest(const Path& folder, const Manifest& manifest) {
  write_file(folder / "tokenizer.json", manifest.tokenizer->json());
  Json tokenizer = Json::parse(tokenizer_record(*manifest.tokenizer));
  tokenizer["crc32"] = extend_crc(0, manifest.tokenizer->json());
  Json fields = {{"format", format_name},
                 {"version", checkpoint_version},
                 {"step", manifest.progress.step},
                 {"data", data_to_json(manifest)},
                 {"config", Json::parse(manifest.config_json)},
                 {"tokenizer", tokenizer},
                 {"parameters", manifest.shapes},
                 {"digest", manifest.digest()},
                 {"placement", manifest.placement},
                 {"files", files_to_json(manifest.files)}};
  if (!manifest.copies.empty()) fields["copies"] = manifest.copies;
  if (!manifest.teacher_digest.empty()) fields["teacher_digest"] = manifest.teacher_digest;
  if (const BaseRecord& base = manifest.base; !base.digest.empty()) {
    fields["base"] = Json::parse(to_line({{"location", base.location}, {"digest", base.digest}}));
    if (base.is_unbiased) fields["base"]["unbiased"] = true;
    if (!base.format.empty()) fields["base"]["format"] = base.format;
  }
  const uint32_t crc = extend_crc(0, fields.dump());
  fields["crc32"] = crc;
  write_file(folder / "manifest.json", fields.dump(1) + "\n");
}

std::string encode_files(const std::vector<CheckpointFile>& files) {
  return files_to_json(files).dump();
}

std::vector<CheckpointFile> decode_files(const std::string& text) {
  return files_from_json(Json::parse(text));
}

Checkpoint::Checkpoint(Path folder)
    : folder_(std::move(folder)), manifest_(read_manifest(folder_ / "manifest.json")) {
  for (size_t i = 0; i < manifest_.files.size(); ++i) {
    const std::string& name = manifest_.files[i].name;
    if (name.empty() || name[0] == '.' || name.size() > NAME_MAX ||
        name.find_first_of(std::string{'/', '\0'}) != std::string::npos) {
      reject(folder_.string(), ": the manifest names a file outside the checkpoint: ", name);
    }
    for (const Slice& slice : manifest_.files[i].slices)
      pieces_[slice.tensor].push_back({slice, i});
  }
  for (auto& [tensor, pieces] : pieces_) {
    std::ranges::sort(pieces, {}, [](const Piece& piece) { return piece.slice.start; });
  }
  const std::vector<std::string> of_adamw = optimizer_named(OptimizerName::adamw).state_prefixes();
  const std::vector<std::string> of_chosen = optimizer_of(manifest_, folder_).state_prefixes();
  for (const auto& [name, shape] : manifest_.shapes) {
    const int64_t size = StoredTensor{name, shape}.size();
    check_coverage(name, size);
    for (const std::string& prefix : holds(of_adamw.back() + name) ? of_adamw : of_chosen)
      check_coverage(prefix + name, size);
  }
}

void Checkpoint::check_coverage(const std::string& tensor, int64_t size) const {
  int64_t covered = 0;
  if (const auto found = pieces_.find(tensor); found != pieces_.end()) {
    for (const auto& [slice, file] : found->second) {
      const bool follows = slice.start == covered && slice.size > 0 && slice.size <= size - covered;
      covered = follows ? covered + slice.size : -1;
      if (!follows) break;
    }
  }
  if (covered != size) {
    reject(folder_.string(), ": the manifest's slices do not cover ", tensor, " exactly once");
  }
}

void Checkpoint::verify(const CheckpointFile& file) const {
  const Path path = folder_ / file.name;
  std::optional<InputFile> input;
  read_stored([&] { input.emplace(path); });
  if (input->size() != file.bytes) {
    reject(path.string(), ": this file has ", input->size(), " bytes; the manifest says ",
           file.bytes);
  }
  std::string buffer(1 << 20, '\0');
  uint32_t crc = 0;
  for (int64_t position = 0; position < file.bytes; position += std::ssize(buffer)) {
    buffer.resize(std::min(std::ssize(buffer), file.bytes - position));
    input->read(position, buffer);
    crc = extend_crc(crc, buffer);
  }
  if (crc != file.crc32) reject(path.string(), ": this file is corrupt: its checksum is wrong");
}

void Checkpoint::read(const std::string& name, int64_t start, std::span<float> out) const {
  for (const auto& [slice, index] : pieces_.at(name)) {
    const int64_t first = std::max(start, slice.start);
    const int64_t end = std::min(start + std::ssize(out), slice.start + slice.size);
    if (first >= end) continue;
    const Path path = folder_ / manifest_.files[index].name;
    read_stored([&, number = index] { opened_.try_emplace(number, path); });
    const SafetensorsFile& file = opened_.at(index);
    const auto entry = file.entries().find(slice.key());
    if (entry == file.entries().end() || entry->second.tensor.size() != slice.size) {
      reject(path.string(), ": ", slice.key(), " is missing or has the wrong size");
    }
    const int64_t offset = first - slice.start;
    read_stored([&] { file.read(entry->first, offset, out.subspan(first - start, end - first)); });
  }
}

Path checkpoint_folder(const Path& run, int64_t step) {
  return run / "checkpoints" / ("step-" + zero_padded(step, 8));
}

Path draft_of(const Path& checkpoint) { return checkpoint.string() + draft_extension; }

int64_t step_of(const Path& checkpoint) {
  return std::stoll(checkpoint.filename().string().substr(5));
}

std::vector<std::string> prune_checkpoints(const Path& run, const Path& newest,
                                           const CheckpointConfig& kept) {
  int64_t keep = kept.keep;
  std::vector<std::string> warnings;
  const auto check = [&](const Path& path, std::error_code error) {
    if (!error) return;
    warnings.push_back(concat("cannot remove ", path.string(), ": ", error.message(),
                              "; the next save will try again"));
  };
  std::error_code error;
  try {
    // Renamed first, so that a half-removed folder is never taken for a checkpoint.
    for (const Path& checkpoint : list_checkpoints(run)) {
      if (checkpoint >= newest || --keep > 0 || kept.is_milestone(step_of(checkpoint))) continue;
      if (checkpoint.filename() == best_checkpoint(run).filename()) continue;
      // One that cannot be looked into stays too.
      if (fs::exists(checkpoint / adapters_file, error) || error) continue;
      fs::rename(checkpoint, draft_of(checkpoint), error);
      check(checkpoint, error);
    }
    for (const Path& path : checkpoint_entries(run)) {
      if (path.extension() != draft_extension || !path.stem().string().starts_with("step-"))
        continue;
      fs::remove_all(path, error);
      check(path, error);
    }
  } catch (const StorageError& failure) {
    warnings.emplace_back(failure.what());
  }
  return warnings;
}

Path best_checkpoint(const Path& run) {
  std::error_code absent;
  const Path target = fs::read_symlink(run / "best", absent);
  return absent ? Path() : run / target;
}

void link_best(const Path& run, const Path& checkpoint) {
  with_retries([&] {
    const Path draft = draft_of(run / "best");
    fs::remove(draft);
    fs::create_directory_symlink(checkpoint.parent_path().filename() / checkpoint.filename(),
                                 draft);
    fs::rename(draft, run / "best");
  });
}

std::vector<Path> list_checkpoints(const Path& run) {
  std::vector<Path> folders;
  for (const Path& entry : checkpoint_entries(run)) {
    const std::string name = entry.filename();
    if (name.size() == 13 && name.starts_with("step-") &&
        name.find_first_not_of("0123456789", 5) == std::string::npos) {
      folders.push_back(entry);
    }
  }
  std::ranges::sort(folders, std::greater<>());
  return folders;
}

}  // namespace conclave

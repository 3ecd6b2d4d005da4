#include "launch/export/source.h"

#include "core/tokenizer/unicode.h"
#include "launch/hub/model_files.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

// Whether the tokenizer has every token that an added_tokens.json or special_tokens_map.json names.
bool has_tokens_of(const Path& file, const Tokenizer& tokenizer) {
  const nlohmann::json fields = read_settings_file(file);
  return std::ranges::all_of(fields.items(), [&](const auto& item) {
    const nlohmann::json texts =
        item.value().is_number() ? nlohmann::json(item.key()) : item.value().flatten();
    return std::all_of(texts.begin(), texts.end(), [&](const nlohmann::json& text) {
      return !text.is_string() || find_token(tokenizer.vocabulary(), text) >= 0;
    });
  });
}

void copy_to(const Path& from, const Path& folder, const Path& name) {
  write_file(folder / name, read_file(from / name, largest_json_file));
}

}  // namespace

ExportSource::ExportSource(const Job& job, const StoredModel& stored, Wanted wanted,
                           const std::string& moved)
    : record(Provenance::of(*stored.tokenizer)),
      keeps_towers_(wanted == Wanted::files_and_tensors) {
  const bool has_record = !record.location.empty();  // earlier releases kept none
  const bool needs_tensors =
      wanted == Wanted::files_and_tensors && !record.untrained_digest.empty();
  if (has_record && !needs_tensors && (wanted == Wanted::record || record.files.empty())) return;

  std::string fault;
  for (const std::string& place : {moved, stored.folder.string(), stored.base.location,
                                   from_printable(record.location).value_or("")}) {
    if (place.empty() || model_ ||
        on_any_rank(*job.world(), fs::exists(Path(place) / "manifest.json")))
      continue;
    try {
      StoredModel found = open_without_base(job, place, HubFiles::settings);
      const bool predicts = Provenance::of(*found.tokenizer)
                                .config.value("num_nextn_predict_layers", nlohmann::json()) > 0;
      if (needs_tensors || (!has_record && predicts && wanted == Wanted::files_and_tensors))
        found = open_without_base(job, place, HubFiles::everything);
      const Provenance own = Provenance::of(*found.tokenizer);
      if (needs_tensors && own.untrained_digest != record.untrained_digest)
        throw AgreedError(place + " has other tensors");
      if (!has_record) record = own;
      if (!found.folder.empty()) model_ = std::move(found);
    } catch (const AgreedError& error) {
      if (fault.empty()) fault = error.what();
    }
  }
  const std::string lost =
      concat("the model that this one began as cannot be opened (", fault, ")");
  if (!model_ && needs_tensors) {
    throw AgreedError(concat(lost,
                             ". It has the tensors that were not trained, such as a vision tower "
                             "or layers for multi-token prediction. Say where it is with --base, ",
                             "or leave them out with --trained-only"));
  }
  if (!model_ && has_record)
    log::warn(concat(lost,
                     ", so the export has tokenizer.json without the tokenizer's other files. "
                     "--base says where it is"));
  if (!model_ || wanted != Wanted::files_and_tensors) return;
  untrained = model_->untrained;
  const int64_t tokens = model_->config.model.vocab_size;
  const auto has_all_tokens = [&](const auto& entry) {
    return entry.second.shape.size() == 2 && entry.second.shape[0] == tokens;
  };
  if (tokens != stored.config.model.vocab_size && std::ranges::any_of(untrained, has_all_tokens)) {
    throw AgreedError(
        "the layers for multi-token prediction do not know this model's new tokens. Leave them out "
        "with --trained-only");
  }
}

void ExportSource::copy_files(const Tokenizer& exported, const Path& folder) const {
  for (const auto& [name, text] : record.licences) {
    if (is_plain_name(name)) write_file(folder / name, from_printable(text).value_or(text));
  }
  if (!model_) return;
  const Path& from = model_->folder;
  const Tokenizer& own = *model_->tokenizer;
  const HfMetadata ours = HfMetadata::of(exported);
  const HfMetadata theirs = HfMetadata::of(own);
  const auto is_for_processor = [](const std::string& name) {
    return name.ends_with("processor_config.json");
  };
  for (const std::string& name : Provenance::of(own).files) {
    if (is_for_processor(name) && keeps_towers_)
      write_file(folder / name, read_public_settings(from / name).dump(2) + "\n");
  }
  if (ours.is_placeholder != theirs.is_placeholder ||
      !exported.matches_fingerprint(own.fingerprint()))
    return;
  // These files would override tokenizer_config.json.
  const bool is_unchanged = exported.json() == own.json() && ours.tokenizer == theirs.tokenizer &&
                            exported.end_of_text() == own.end_of_text();
  for (const std::string& name : Provenance::of(own).files) {
    const bool lists_tokens = name == "added_tokens.json" || name == "special_tokens_map.json";
    if (is_for_processor(name)) continue;
    if ((lists_tokens || name.starts_with("chat_template.")) && !is_unchanged) continue;
    if (lists_tokens && !ours.is_placeholder && !has_tokens_of(from / name, exported)) continue;
    copy_to(from, folder, name);
    if (name != hub_template_file || !fs::is_directory(from / hub_templates_folder)) continue;
    fs::create_directory(folder / hub_templates_folder);
    for (const fs::directory_entry& entry : fs::directory_iterator(from / hub_templates_folder)) {
      if (entry.path().extension() == ".jinja")
        copy_to(from, folder, hub_templates_folder / entry.path().filename());
    }
  }
  if (ours.is_placeholder && fs::exists(from / "tokenizer_config.json"))
    write_file(folder / "tokenizer_config.json",
               read_public_settings(from / "tokenizer_config.json").dump(2) + "\n");
}

}  // namespace conclave

#include "launch/data/entry_files.h"

#include "core/data/text/columns.h"
#include "core/util/home.h"
#include "launch/hub/hub_data.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

void take_conversations(EntryFiles& files, const std::string& key) {
  std::optional<std::string> text_field;
  std::optional<Path> with_text_too;
  std::erase_if(files.documents, [&](const Path& file) {
    if (!holds_rows(file, files.reading.format)) return false;
    const RowKind kind = kind_of_rows(file, files.reading);
    if (kind.is_conversation) files.conversations.push_back(file);
    if (kind.text_field.empty()) return kind.is_conversation;
    if (kind.is_conversation && !with_text_too) with_text_too = file;
    if (!text_field) text_field = kind.text_field;
    return kind.is_conversation;
  });
  files.reading.field = text_field.value_or(files.reading.field);
  if (!with_text_too) return;
  log::info(concat(key, ": ", with_text_too->string(),
                   " is read as conversations. To read its text field instead, use ",
                   files.reading.from == SettingsFrom::data_keys ? "data.columns={text: text}"
                                                                 : "--columns text=text"));
}

// An empty part of a data set is of neither kind.
bool has_no_rows(const Path& file) {
  return holds_rows(file, DocumentFormat::by_name) && !RecordSource::open(file)->next();
}

}  // namespace

DocumentOptions reading_options(const DataConfig& config, SettingsFrom from) {
  return {.columns = config.columns,
          .skips_malformed_lines = config.skip_bad_rows,
          .from = from,
          .use = config.row_use};
}

InputFiles list_inputs(const std::string& path, const std::string& key,
                       const DocumentOptions& options, DataUse use) {
  InputFiles files = find_inputs(path, key, options);
  for (const std::string& note : choose_files(files, path, key, options, use))
    log::info(concat(key, ": ", note));
  for (const std::string& doubt : files.warnings) log::warn(concat(key, ": ", doubt));
  if (const std::vector<Path>& skipped = files.skipped; !skipped.empty()) {
    log::warn(concat(key, ": left out ", plural(std::ssize(skipped), "file"), " with no documents",
                     skipped.size() > 1 ? ", such as " : ": ", skipped[0].string()));
  }
  return files;
}

EntryFiles list_entry(const Job& job, const std::string& path, const std::string& key,
                      const DocumentOptions& options, DataUse use) {
  const std::string local = data_on_disk(job, path, key);
  EntryFiles files;
  job.run_with_heartbeat([&] {
    files = {list_inputs(local, key, options, use), {}, options};
    take_conversations(files, key);
    if (!files.conversations.empty()) std::erase_if(files.documents, has_no_rows);
    std::vector<Path> others = files.documents;
    for (const auto* more : {&files.token_files, &files.prepared})
      others.insert(others.end(), more->begin(), more->end());
    if (!files.conversations.empty() && !others.empty()) {
      reject(key, ": ", path, " has conversations, such as ", files.conversations[0].string(),
             ", and other data, such as ", others[0].string(),
             ". Name each kind in an entry of its own");
    }
    if (files.conversations.empty() && others.empty() && !files.skipped.empty()) {
      reject(key, ": ", path, " has no file of text, conversations or tokens. Name ",
             files.skipped[0].string(), " itself to see why it is none of them");
    }
  });
  job.expect_same({{concat(key, " (", path, ")"),
                    concat(plural(std::ssize(files.documents) + std::ssize(files.conversations),
                                  "document file"),
                           ", ", plural(std::ssize(files.token_files), "token file"), " and ",
                           plural(std::ssize(files.prepared), "prepared folder"))}});
  return files;
}

Path file_of_questions(const Job& job, const std::string& path, const std::string& key) {
  const std::string local = data_on_disk(job, path, key);
  Path file = expand_home(local);
  job.run_on_all_ranks([&] {
    std::error_code ignored;  // listing it will say what is wrong
    if (std::filesystem::is_regular_file(file, ignored)) return;
    const std::vector<Path> found = list_inputs(local, key, {}, DataUse::validation).documents;
    if (found.size() != 1) {
      reject(key, ": ", path, " has ", plural(std::ssize(found), "file"),
             " of questions, but a task is one file. Name that file");
    }
    file = found[0];
  });
  return file;
}

std::string describe_skipped(int64_t count, const std::string& first) {
  return count == 0 ? "" : concat("skipped ", plural(count, "bad row"), ", starting with ", first);
}

}  // namespace conclave

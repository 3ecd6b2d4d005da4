#include "core/data/text/parquet.h"

#include <dlfcn.h>

#include <algorithm>

#include "core/data/text/arrow_module.h"
#include "core/util/error.h"

namespace conclave {
namespace {

// The module stays loaded until the program ends.
auto* load_module(const Path& file) {
  const Path module = parquet_module();
  if (!std::filesystem::exists(module)) {
    reject(file.string(), ": this is Parquet, but this build has no Apache Arrow to read it (",
           module.string(), " is missing). Convert the file to JSON Lines, or build with Arrow as ",
           "docs/building.md describes");
  }
  void* library = dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* open = library ? dlsym(library, "conclave_open_parquet") : nullptr;
  if (!open) fail(file.string(), ": cannot load Apache Arrow to read Parquet: ", dlerror());
  return reinterpret_cast<decltype(&conclave_open_parquet)>(open);
}

class Parquet final : public RecordSource {
 public:
  explicit Parquet(const Path& path) : path_(path), file_(path) {
    auto* open = load_module(path);
    try {
      table_.reset(open(file_.size(), [this](int64_t position, std::span<char> out) {
        file_.read(position, out);
      }));
    } catch (const InputError& error) {
      reject(path_.string(), ": this is not a whole Parquet file: ", error.what());
    }
  }

  void keep_only(const std::string& column) {
    const std::vector<std::string> names = table_->columns();
    if (std::ranges::find(names, column) == names.end()) {
      std::string list;
      for (const std::string& name : names) list += (list.empty() ? "" : ", ") + name;
      const std::optional<Record> first = next();
      reject(path_.string(), ": there is no column \"", column, "\", only ", list,
             first && is_conversation(first->text)
                 ? conversations_need_no_prepare
                 : ". See the option --field of `conclave prepare`");
    }
    table_->keep_only(column);
  }

  std::optional<Record> next() override {
    std::optional<std::string> text;
    try {
      text = table_->next();
    } catch (const InputError& error) {
      reject(place_of(path_, {.row = rows_ + 1}),
             ": this Parquet file is damaged at or after this row: ", error.what());
    }
    if (!text) return {};
    Record record{.text = std::move(*text), .row = ++rows_};
    if (record.text.size() > longest_unbroken) {
      reject(place_of(path_, record), ": this row is over ", longest_unbroken >> 20,
             " MiB, the limit");
    }
    return record;
  }

  // An estimate, since columns are not stored in the order of rows.
  [[nodiscard]] int64_t stored_bytes_read() const override {
    if (rows_ >= table_->rows()) return file_.size();
    const double share = static_cast<double>(rows_) / static_cast<double>(table_->rows());
    return static_cast<int64_t>(share * static_cast<double>(file_.size()));
  }

 private:
  Path path_;
  InputFile file_;
  std::unique_ptr<ParquetTable> table_;
  int64_t rows_ = 0;
};

}  // namespace

Path parquet_module() {
  const Path programs = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  return programs.parent_path() / "lib/conclave/parquet.so";
}

bool is_parquet(const Path& file) {
  const InputFile input(file);
  std::string magic(std::min<int64_t>(4, input.size()), '\0');
  input.read(0, magic);
  return magic == "PAR1" || lower_case(file.extension()) == ".parquet";
}

std::unique_ptr<RecordSource> open_parquet(const Path& file,
                                           const std::optional<std::string>& column) {
  auto source = std::make_unique<Parquet>(file);
  if (column) source->keep_only(*column);
  return source;
}

}  // namespace conclave

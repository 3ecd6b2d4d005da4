#include "core/data/examples/example_file.h"

#include <omp.h>

#include "core/chat/conversation_encoder.h"
#include "core/data/text/rows.h"

namespace conclave {
namespace {

constexpr std::array<int32_t, 2> header{0x58454e43, 1};
constexpr int32_t end_mark = -1;

void write_values(OutputFile& file, std::span<const int32_t> values) {
  file.write({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

std::vector<int32_t> stored_form(const std::vector<Example>& examples) {
  std::vector<int32_t> values;
  for (const auto& [tokens, is_trained] : examples) {
    values.push_back(static_cast<int32_t>(tokens.size()));
    for (size_t i = 0; i < tokens.size(); ++i)
      values.push_back(is_trained[i] != 0 ? ~tokens[i] : tokens[i]);
  }
  return values;
}

// Each encoder has a thread. The error of the earliest row is the one that is thrown.
void write_rows(const std::vector<Row>& rows, std::vector<ConversationEncoder>& encoders,
                OutputFile& file) {
  std::vector<std::vector<int32_t>> results(rows.size());
  std::vector<std::exception_ptr> errors(rows.size());
  const int64_t count = std::ssize(rows);
#pragma omp parallel for schedule(dynamic) num_threads(encoders.size()) default(none) \
    shared(rows, encoders, results, errors, count)
  for (int64_t i = 0; i < count; ++i) {
    try {
      results[i] =
          stored_form(encoders[omp_get_thread_num()].encode(rows[i].fields, rows[i].where));
    } catch (...) {
      errors[i] = std::current_exception();
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    if (errors[i]) std::rethrow_exception(errors[i]);
    write_values(file, results[i]);
  }
}

}  // namespace

Examples::Examples(const Path& file) {
  const std::string_view bytes = files_.emplace_back(file).bytes();
  Stored rest(reinterpret_cast<const int32_t*>(bytes.data()), bytes.size() / sizeof(int32_t));
  const bool has_header =
      rest.size() > header.size() && std::ranges::equal(rest.first(header.size()), header);
  if (has_header) rest = rest.subspan(header.size());
  while (has_header && rest[0] >= 0 && rest[0] + int64_t{1} < std::ssize(rest)) {
    list_.push_back(rest.subspan(1, rest[0]));
    rest = rest.subspan(1 + rest[0]);
  }
  if (!has_header || rest.size() != 1 || rest[0] != end_mark) {
    reject(file.string(), ": this is not a whole file of tokenized conversations");
  }
}

Examples Examples::slice(int64_t begin, int64_t end) const {
  Examples part;
  part.files_ = files_;
  part.list_.assign(list_.begin() + begin, list_.begin() + end);
  return part;
}

void Examples::append(const Examples& other) {
  files_.insert(files_.end(), other.files_.begin(), other.files_.end());
  list_.insert(list_.end(), other.list_.begin(), other.list_.end());
}

int64_t write_examples(const Path& output, const std::vector<Path>& files,
                       const SharedTokenizer& tokenizer, const std::string& date,
                       const std::function<void(int64_t rows)>& on_progress) {
  constexpr size_t rows_at_once = 256;
  std::vector<ConversationEncoder> encoders;
  while (std::ssize(encoders) < omp_get_max_threads()) encoders.emplace_back(tokenizer, date);
  OutputFile file(output);
  write_values(file, header);
  int64_t done = 0;
  for (const Path& path : files) {
    RowReader reader(path);
    for (bool has_more = true; has_more;) {
      std::vector<Row> rows;
      while (has_more && rows.size() < rows_at_once) {
        std::optional<Row> row = reader.next();
        has_more = row.has_value();
        if (row) rows.push_back(std::move(*row));
      }
      write_rows(rows, encoders, file);
      on_progress(done += std::ssize(rows));
    }
  }
  write_values(file, {&end_mark, 1});
  file.sync();
  int64_t unknown = 0;
  for (const ConversationEncoder& encoder : encoders) unknown += encoder.unknown_bytes();
  return unknown;
}

}  // namespace conclave

#include "core/data/examples/example_file.h"

#include "core/data/examples/row_encoding.h"

namespace conclave {
namespace {

constexpr std::array<int32_t, 2> header{0x58454e43, 2};
constexpr int32_t end_mark = -1;
constexpr int32_t same_row_mark = -2;
constexpr int32_t note_mark = -3;

void write_values(OutputFile& file, std::span<const int32_t> values) {
  file.write({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

void append_stored(const std::vector<Example>& row, std::vector<int32_t>& values) {
  for (const Example& example : row) {
    if (&example != row.data()) values.push_back(same_row_mark);
    values.push_back(static_cast<int32_t>(example.tokens.size()));
    for (size_t i = 0; i < example.tokens.size(); ++i)
      values.push_back(example.is_trained[i] != 0 ? ~example.tokens[i] : example.tokens[i]);
    if (example.note.empty()) continue;
    values.insert(values.end(), {note_mark, static_cast<int32_t>(example.note.size())});
    const size_t first = values.size();
    values.resize(first + (example.note.size() + 3) / 4);
    std::ranges::copy(example.note, reinterpret_cast<char*>(&values[first]));
  }
}

}  // namespace

Examples::Examples(const Path& file) {
  const std::string_view bytes = files_.emplace_back(file).bytes();
  Stored rest(reinterpret_cast<const int32_t*>(bytes.data()), bytes.size() / sizeof(int32_t));
  const bool has_header =
      rest.size() > header.size() && std::ranges::equal(rest.first(header.size()), header);
  if (has_header) rest = rest.subspan(header.size());
  bool continues = false;
  while (has_header && rest[0] >= 0 && rest[0] + int64_t{1} < std::ssize(rest)) {
    list_.push_back(rest.subspan(1, rest[0]));
    continues_row_.push_back(continues);
    rest = rest.subspan(1 + rest[0]);
    std::string_view& note = notes_.emplace_back();
    if (rest.size() > 2 && rest[0] == note_mark && rest[1] > 0 &&
        (rest[1] + int64_t{3}) / 4 + 2 < std::ssize(rest)) {
      note = {reinterpret_cast<const char*>(&rest[2]), static_cast<size_t>(rest[1])};
      rest = rest.subspan(2 + (note.size() + 3) / 4);
    }
    continues = rest.size() > 1 && rest[0] == same_row_mark;
    if (continues) rest = rest.subspan(1);
  }
  if (!has_header || rest.size() != 1 || rest[0] != end_mark) {
    reject(file.string(), ": this is not a whole file of tokenized conversations");
  }
}

Examples Examples::slice(int64_t begin, int64_t end) const {
  Examples part;
  part.files_ = files_;
  part.list_.assign(list_.begin() + begin, list_.begin() + end);
  part.notes_.assign(notes_.begin() + begin, notes_.begin() + end);
  part.continues_row_.assign(continues_row_.begin() + begin, continues_row_.begin() + end);
  if (begin < end) part.continues_row_[0] = false;
  return part;
}

void Examples::append(const Examples& other) {
  files_.insert(files_.end(), other.files_.begin(), other.files_.end());
  list_.insert(list_.end(), other.list_.begin(), other.list_.end());
  notes_.insert(notes_.end(), other.notes_.begin(), other.notes_.end());
  continues_row_.insert(continues_row_.end(), other.continues_row_.begin(),
                        other.continues_row_.end());
}

std::vector<Examples::RowSpan> Examples::rows() const {
  std::vector<RowSpan> spans;
  for (int64_t i = 0; i < size(); ++i) {
    if (!continues_row_[i]) spans.push_back({i, i, 0});
    spans.back().end = i + 1;
    spans.back().context = std::max(spans.back().context, std::ssize(list_[i]) - 1);
  }
  return spans;
}

RowCounts write_examples(const Path& output, const std::vector<Path>& files,
                         const DocumentOptions& options, const SharedTokenizer& tokenizer,
                         const std::string& date,
                         const std::function<void(int64_t rows)>& on_progress) {
  OutputFile file(output);
  std::vector<int32_t> values(header.begin(), header.end());
  int64_t done = 0;
  const auto store = [&](const std::string& /*where*/, const std::vector<Example>& row) {
    append_stored(row, values);
    on_progress(++done);
    if (values.size() < size_t{1} << 16) return;
    write_values(file, values);
    values.clear();
  };
  RowCounts counts = encode_rows(files, options, tokenizer, date, store);
  values.push_back(end_mark);
  write_values(file, values);
  file.sync();
  return counts;
}

}  // namespace conclave

// Decodes Parquet with Apache Arrow, and writes each row as JSON. This file is a module of its own,
// and can use only the inline parts of the rest of Conclave.

#include "core/data/text/arrow_module.h"

#include <arrow/array.h>
#include <arrow/buffer.h>
#include <arrow/extension_type.h>
#include <arrow/io/interfaces.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/utf8.h>
#include <parquet/arrow/reader.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>

#include "core/util/error.h"

namespace conclave {
namespace {

void check(const arrow::Status& status) {
  if (!status.ok()) reject(status.message().substr(0, status.message().find('\n')));
}

template <class Value>
Value checked(arrow::Result<Value> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

template <class Array>
const Array& as(const arrow::Array& array) {
  return static_cast<const Array&>(array);
}

void write_string(std::string_view text, std::string& json) {
  constexpr std::string_view digits = "0123456789abcdef";
  const auto is_special = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
  json += '"';
  while (!text.empty()) {
    const size_t plain = std::ranges::find_if(text, is_special) - text.begin();
    json += text.substr(0, plain);
    if (plain == text.size()) break;
    const char special = text[plain];
    if (special >= ' ' || special == '\n') {
      json += {'\\', special == '\n' ? 'n' : special};
    } else {
      json += {'\\', 'u', '0', '0', digits[special >> 4], digits[special & 15]};
    }
    text.remove_prefix(plain + 1);
  }
  json += '"';
}

// Some writers store text as bytes. Other bytes, such as a picture's, have no form in JSON.
void write_bytes(std::string_view bytes, std::string& json) {
  if (!arrow::util::ValidateUTF8(bytes)) {
    json += "null";
    return;
  }
  write_string(bytes, json);
}

void write_real(double value, std::string& json) {
  std::array<char, 32> digits{};
  char* end = std::to_chars(digits.begin(), digits.end(), value, std::chars_format::scientific).ptr;
  json += std::isfinite(value) ? std::string_view(digits.data(), end) : "null";
}

std::string as_text(const arrow::Array& array, int64_t index) {
  const auto scalar = checked(array.GetScalar(index));
  if (!arrow::is_base_binary_like(array.type_id())) return scalar->ToString();
  return std::string(static_cast<const arrow::BaseBinaryScalar&>(*scalar).view());
}

void write_value(const arrow::Array& array, int64_t index, std::string& json);

// A struct has the fields of every row, so a tool call's arguments include those of all other
// tools, as nulls. Those are left out, since a chat template would write them.
void write_object(const arrow::StructArray& array, int64_t index, std::string& json,
                  bool is_arguments = false) {
  json += '{';
  for (int field = 0; field < array.num_fields(); ++field) {
    const arrow::Array& values = *array.field(field);
    const std::string& name = array.type()->field(field)->name();
    if (is_arguments && values.IsNull(index)) continue;
    if (json.back() != '{') json += ',';
    write_string(name, json);
    json += ':';
    if (values.type_id() == arrow::Type::STRUCT && !values.IsNull(index)) {
      write_object(as<arrow::StructArray>(values), index, json,
                   is_arguments || name == "arguments");
    } else {
      write_value(values, index, json);
    }
  }
  json += '}';
}

void write_map(const arrow::MapArray& array, int64_t index, std::string& json) {
  json += '{';
  for (int64_t i = 0; i < array.value_length(index); ++i) {
    if (i > 0) json += ',';
    write_string(as_text(*array.keys(), array.value_offset(index) + i), json);
    json += ':';
    write_value(*array.items(), array.value_offset(index) + i, json);
  }
  json += '}';
}

template <class List>
void write_list(const List& array, int64_t index, std::string& json) {
  json += '[';
  for (int64_t i = 0; i < array.value_length(index); ++i) {
    if (i > 0) json += ',';
    write_value(*array.values(), array.value_offset(index) + i, json);
  }
  json += ']';
}

void write_extension(const arrow::ExtensionArray& array, int64_t index, std::string& json) {
  if (array.extension_type()->extension_name() != "arrow.json")
    return write_value(*array.storage(), index, json);
  json += as_text(*array.storage(), index);
}

// A type that JSON lacks, such as a date or a decimal, becomes a string.
void write_value(const arrow::Array& array, int64_t index, std::string& json) {
  using arrow::Type;
  if (array.IsNull(index)) {
    json += "null";
    return;
  }
  if (arrow::is_integer(array.type_id()) || array.type_id() == Type::BOOL) {
    json += as_text(array, index);
    return;
  }
  switch (array.type_id()) {
    case Type::STRING:
      return write_string(as<arrow::StringArray>(array).GetView(index), json);
    case Type::LARGE_STRING:
      return write_string(as<arrow::LargeStringArray>(array).GetView(index), json);
    case Type::STRING_VIEW:
      return write_string(as<arrow::StringViewArray>(array).GetView(index), json);
    case Type::BINARY:
      return write_bytes(as<arrow::BinaryArray>(array).GetView(index), json);
    case Type::LARGE_BINARY:
      return write_bytes(as<arrow::LargeBinaryArray>(array).GetView(index), json);
    case Type::FLOAT:
      return write_real(as<arrow::FloatArray>(array).Value(index), json);
    case Type::DOUBLE:
      return write_real(as<arrow::DoubleArray>(array).Value(index), json);
    case Type::STRUCT:
      return write_object(as<arrow::StructArray>(array), index, json);
    case Type::MAP:
      return write_map(as<arrow::MapArray>(array), index, json);
    case Type::LIST:
      return write_list(as<arrow::ListArray>(array), index, json);
    case Type::LARGE_LIST:
      return write_list(as<arrow::LargeListArray>(array), index, json);
    case Type::LIST_VIEW:
      return write_list(as<arrow::ListViewArray>(array), index, json);
    case Type::LARGE_LIST_VIEW:
      return write_list(as<arrow::LargeListViewArray>(array), index, json);
    case Type::FIXED_SIZE_LIST:
      return write_list(as<arrow::FixedSizeListArray>(array), index, json);
    case Type::EXTENSION:
      return write_extension(as<arrow::ExtensionArray>(array), index, json);
    case Type::DICTIONARY: {
      const auto& coded = as<arrow::DictionaryArray>(array);
      return write_value(*coded.dictionary(), coded.GetValueIndex(index), json);
    }
    default:
      return write_bytes(as_text(array, index), json);
  }
}

// Lets Arrow read through the program's own files, so that failing storage is retried, and is not
// taken for a damaged file.
class Bytes final : public arrow::io::RandomAccessFile {
 public:
  Bytes(int64_t size, ParquetTable::Read read) : size_(size), read_(std::move(read)) {}

  arrow::Status Close() override { return {}; }
  [[nodiscard]] bool closed() const override { return false; }
  arrow::Result<int64_t> GetSize() override { return size_; }
  [[nodiscard]] arrow::Result<int64_t> Tell() const override { return position_; }

  arrow::Status Seek(int64_t position) override {
    position_ = std::clamp<int64_t>(position, 0, size_);
    return {};
  }

  arrow::Result<int64_t> Read(int64_t count, void* out) override {
    count = available(count);
    read_(position_, std::span(static_cast<char*>(out), count));
    position_ += count;
    return count;
  }

  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(int64_t count) override {
    std::string bytes(available(count), '\0');
    check(Read(count, bytes.data()).status());
    return arrow::Buffer::FromString(std::move(bytes));
  }

 private:
  [[nodiscard]] int64_t available(int64_t count) const {
    return std::clamp<int64_t>(count, 0, size_ - position_);
  }

  int64_t size_;
  ParquetTable::Read read_;
  int64_t position_ = 0;
};

class Table final : public ParquetTable {
 public:
  // These settings hold a few pages in memory. Arrow's defaults would hold a whole row group.
  Table(int64_t size, const Read& read) {
    parquet::ReaderProperties pages(arrow::system_memory_pool());
    pages.enable_buffered_stream();
    pages.set_buffer_size(1 << 18);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches;
    batches.set_pre_buffer(false);
    batches.set_batch_size(64);
    batches.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(std::make_shared<Bytes>(size, read), pages));
    file_ = checked(builder.memory_pool(arrow::system_memory_pool())->properties(batches)->Build());
    metadata_ = file_->parquet_reader()->metadata();
    leaves_.resize(metadata_->num_columns());
    std::iota(leaves_.begin(), leaves_.end(), 0);
  }

  [[nodiscard]] int64_t rows() const override { return metadata_->num_rows(); }

  [[nodiscard]] std::vector<std::string> columns() const override {
    const auto* root = metadata_->schema()->group_node();
    std::vector<std::string> names(root->field_count());
    for (int i = 0; i < root->field_count(); ++i) names[i] = root->field(i)->name();
    return names;
  }

  void keep_only(const std::string& column) override {
    std::erase_if(leaves_, [&](int leaf) {
      return metadata_->schema()->GetColumnRoot(leaf)->name() != column;
    });
  }

  std::optional<std::string> next() override try {
    while (!batch_ || index_ == batch_->length()) {
      if (!read_batch()) return {};
    }
    std::string json;
    write_object(*batch_, index_++, json);
    return json;
  } catch (const parquet::ParquetException& error) {
    reject(error.what());
  }

 private:
  // Row groups are opened one by one, because a nested dictionary cannot span two of them.
  bool read_batch() {
    std::shared_ptr<arrow::RecordBatch> batch;
    while (!group_ || !(batch = checked(group_->Next()))) {
      if (next_group_ == metadata_->num_row_groups()) return false;
      group_ = checked(file_->GetRecordBatchReader({next_group_++}, leaves_));
    }
    check(batch->Validate());
    batch_ = checked(batch->ToStructArray());
    index_ = 0;
    return true;
  }

  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::vector<int> leaves_;  // the stored columns to read; a nested column has several
  int next_group_ = 0;
  std::unique_ptr<arrow::RecordBatchReader> group_;
  std::shared_ptr<arrow::StructArray> batch_;
  int64_t index_ = 0;
};

}  // namespace

ParquetTable* conclave_open_parquet(int64_t size, const ParquetTable::Read& read) try {
  arrow::util::InitializeUTF8();
  return new Table(size, read);
} catch (const parquet::ParquetException& error) {
  reject(error.what());
}

}  // namespace conclave

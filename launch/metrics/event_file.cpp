// Writes the TFRecord format: each record is a length, its checksum, the data and its checksum. The
// data is an Event message of TensorBoard's event.proto.

#include "launch/metrics/event_file.h"

#include <bit>
#include <chrono>

namespace conclave {
namespace {

template <class Value>
std::string raw(Value value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// TFRecord's masked checksum: CRC-32C, which zlib lacks, rotated and with a constant added.
std::string checksum(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78;
  }
  return raw(std::rotr(~crc, 15) + 0xa282ead8);
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value >>= 7) bytes += static_cast<char>(value | 128);
  return bytes + static_cast<char>(value);
}

// These encode one protocol buffer field, given its field number.
std::string field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, double value) { return varint(number << 3 | 1) + raw(value); }
std::string field(int number, float value) { return varint(number << 3 | 5) + raw(value); }
std::string field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// TensorBoard reads event files in order of name, so the name has a timestamp.
Path new_file_in(const Path& folder) {
  with_retries([&] { std::filesystem::create_directories(folder); });
  return folder / concat("events.out.tfevents.", fixed(now(), 6), ".conclave");
}

}  // namespace

EventFile::EventFile(const Path& folder, int64_t completed_steps) : file_(new_file_in(folder)) {
  write_event(0, field(3, std::string("brain.Event:2")));
  write_event(completed_steps + 1, field(7, field(1, int64_t{1})));  // SessionLog.START
}

void EventFile::append(const Json& line) {
  if (line.contains("at_start")) append(line["at_start"]);
  std::string summary;
  const auto add = [&](const std::string& tag, const Json& value) {
    if (value.is_number()) summary += field(1, field(1, tag) + field(2, value.get<float>()));
  };
  for (const auto& [name, value] : line.items()) {
    if (name != "step") add(name, value);
    if (!value.is_structured() || name == "at_start" || name == "samples" || name == "completions")
      continue;
    for (const auto& [part, inner] : value.items()) {
      add(concat(name, "/", part), inner);
      if (!inner.is_object()) continue;
      for (const auto& [leaf, number] : inner.items())
        add(concat(name, "/", part, "/", leaf), number);
    }
  }
  write_event(line["step"], field(5, summary));
}

void EventFile::write_event(int64_t step, const std::string& contents) {
  const std::string event = field(1, now()) + field(2, step) + contents;
  const std::string length = raw(uint64_t{event.size()});
  file_.write(length + checksum(length) + event + checksum(event));
}

}  // namespace conclave

#pragma once

// Python's operations on strings, for UTF-8 text.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace conclave::jinja {

// The bytes of the first character of a text that is not empty.
std::string_view first_character(std::string_view text);
size_t count_characters(std::string_view text);
std::string encode_character(int32_t code);

// Whether str.isspace holds for one character.
bool is_space(std::string_view character);

// These remove any of `characters`, or white space.
std::string_view strip_left(std::string_view text, std::optional<std::string_view> characters = {});
std::string_view strip_right(std::string_view text,
                             std::optional<std::string_view> characters = {});
std::string_view strip(std::string_view text, std::optional<std::string_view> characters = {});

// Like string_view::find, in linear time whatever the texts.
size_t find_text(std::string_view text, std::string_view part, size_t from = 0);

// Cuts at most `most` times, unless that is negative. No separator means runs of white space.
std::vector<std::string_view> split(std::string_view text,
                                    std::optional<std::string_view> separator, int64_t most);

std::string to_upper(std::string_view text);
std::string to_lower(std::string_view text);

// Python's repr.
std::string quoted_string(std::string_view text);
std::string float_text(double number);

std::string json_string(std::string_view text, bool is_ascii_only);

}  // namespace conclave::jinja

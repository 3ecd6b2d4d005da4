#include "launch/config/yaml_document.h"

#include "core/util/error.h"

namespace conclave {
namespace {

// YAML lets a CR end a line, but yaml-cpp would run on, and take the rest as part of a comment.
void end_lines_with_lf(std::string& text) {
  if (text.find('\0') != std::string::npos) return;  // in UTF-16 that byte may be half of a letter
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] != '\n') text[i] = '\n';
  }
}

bool is_indented_with_tab(const std::string& text, int line_index) {
  std::istringstream lines(text);
  std::string line;
  for (int i = 0; i <= line_index; ++i) std::getline(lines, line);
  return line.find('\t') < line.find_first_not_of(" \t");
}

}  // namespace

YAML::Node parse_yaml(std::string text, const std::string& source) {
  end_lines_with_lf(text);
  std::vector<YAML::Node> documents;
  try {
    documents = YAML::LoadAll(text);
  } catch (const YAML::Exception& error) {
    reject(
        source, ":", error.mark.line + 1, ": this is not valid YAML: ",
        is_indented_with_tab(text, error.mark.line) ? "indent with spaces, not tabs" : error.msg);
  }
  std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
  if (documents.size() > 1) {
    reject(source, ":", documents[1].Mark().line + 1, ": a second YAML document starts here");
  }
  return documents.empty() ? YAML::Node() : documents[0];
}

}  // namespace conclave

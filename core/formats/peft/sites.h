#pragma once

// Where in our parameters the modules that an adapter names are.

#include "core/formats/families/family.h"

namespace conclave {

// Qwen's spelling of a module's or a tensor's name, less any ".weight", and with a final dot.
std::string usual_name(std::string name);

// What the newest transformers calls a matrix of all experts.
std::string name_of_stack(const ParameterInfo& experts);

struct AdapterSite {
  const ParameterInfo* parameter;
  std::vector<ParameterRun> runs;
  int64_t matrices = 1;   // more if it is all experts, stacked
  Reordering reordering;  // of the family's files
};

class AdapterSites {
 public:
  // `spec` must outlive this.
  AdapterSites(const ModelSpec& spec, const Family& family);

  // Null if there is none. `name` is a tensor's, less any ".weight", in any version of transformers
  // or in a server.
  [[nodiscard]] const AdapterSite* find(const std::string& name) const;

 private:
  std::map<std::string, AdapterSite> sites_;
};

}  // namespace conclave

#pragma once

// What a resumed run does otherwise than its checkpoint did.

#include "core/config.h"
#include "core/data/tokens/data_record.h"
#include "core/util/json.h"

namespace conclave {

struct Change {
  std::string key;
  Json before;
  Json after;
  std::string remark;  // for the warning

  [[nodiscard]] std::string text() const;  // "optimizer.lr changed from 0.01 to 0.02"
};

// Only those that can change the result: not the layout, and not the path of the same data.
std::vector<Change> find_changes(const Config& before, const DataRecord& data_before,
                                 const Config& after, const DataRecord& data_after);

}  // namespace conclave

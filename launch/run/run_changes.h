#pragma once

// Finds the settings and data of a resumed run that differ from its checkpoint's.

#include "core/config.h"
#include "core/data/tokens/data_record.h"
#include "core/util/json.h"

namespace conclave {

struct Change {
  std::string key;
  Json before;
  Json after;
  std::string remark;      // extra text for the warning
  bool is_reread = false;  // the same files would have changed too; see why_reread

  [[nodiscard]] bool is_of_length() const {
    return key == "train.steps" || key == "train.tokens" || key == "train.epochs";
  }
  [[nodiscard]] std::string text() const;  // "optimizer.lr changed from 0.01 to 0.02"
};

// Whether validations before and after a change of this key measure different things.
bool decides_validation(const std::string& key);

// Lists only changes that can affect the result: not a new parallel layout, or data that has moved.
std::vector<Change> find_changes(const Config& before, const DataRecord& data_before,
                                 const Config& after, const DataRecord& data_after);

}  // namespace conclave

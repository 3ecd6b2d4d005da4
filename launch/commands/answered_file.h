#pragma once

#include "core/chat/date.h"
#include "launch/commands/commands.h"
#include "launch/data/entry_files.h"
#include "launch/run/answering.h"
#include "launch/run/inference_model.h"

namespace conclave {

// What `generate --prompts` and `eval --answers` share.

// Collective. The template gets the date that the model was trained with, or else today's.
inline PromptFile open_prompts(const Job& job, const StoredModel& stored, const std::string& path,
                               const std::string& option, const DataConfig& reading,
                               const std::function<void(const PromptRow&)>& check = {}) {
  const ModelConfig& model = stored.config.model;
  const std::string& date = reading.date;
  return {job,
          path,
          option,
          reading_options(reading, SettingsFrom::row_flags),
          stored.tokenizer,
          date.empty() ? broadcast_text(*job.world(), today()) : date,
          {model.context_length, model.vocab_size},
          check};
}

// The model's own way of reading rows, with the options' changes.
inline DataConfig reading_for(const StoredModel& stored, const RowOptions& options) {
  DataConfig reading = stored.config.data;
  options.apply_to(reading);
  return reading;
}

// The part of `eval` for --answers. It adds to the JSON result, and returns the same in words.
std::string eval_answers(Job& job, const EvalOptions& options, Json& result);

inline InferenceModel load_for_answers(Job& job, const StoredModel& stored) {
  return {
      job, stored.config, stored.weights, {.operations = {Fusable::experts}, .is_decoding = true}};
}

}  // namespace conclave

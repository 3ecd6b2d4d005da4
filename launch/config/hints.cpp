#include "launch/config/hints.h"

#include <algorithm>

#include "core/util/characters.h"
#include "core/util/text.h"
#include "launch/config/settings.h"

namespace conclave {
namespace {

struct ForeignKey {
  std::string_view names;  // each between spaces
  std::string_view ours;
};

constexpr ForeignKey translated_keys[] = {
    {" base_model model_name_or_path model_name pretrained ", "train.init_from"},
    {" datasets dataset dataset_name train_dataset train_file data_files ", "data.train"},
    {" test_datasets eval_dataset validation_file ", "data.validation"},
    {" val_set_size test_size ", "data.validation_fraction"},
    {" sample_packing ", "data.packing"},
    {" special_tokens additional_special_tokens ", "data.new_tokens"},
    {" dataset_text_field field_messages ", "data.columns"},
    {" output_dir ", "output"},
    {" sequence_len max_length max_seq_length max_seq_len cutoff_len ", "model.context_length"},
    {" r lora_r lora_rank use_peft adapter ", "lora.rank"},
    {" lora_alpha ", "lora.alpha"},
    {" load_in_4bit load_in_8bit bnb_4bit_quant_type ", "lora.base_format"},
    {" target_modules lora_target_modules lora_target_linear target_parameters ", "lora.targets"},
    {" trainable_token_indices modules_to_save lora_modules_to_save ", "lora.tokens"},
    {" num_epochs num_train_epochs ", "train.epochs"},
    {" max_steps ", "train.steps"},
    {" per_device_train_batch_size ", "train.micro_batch_size"},
    {" gradient_checkpointing ", "train.recompute"},
    {" bf16 torch_dtype dtype ", "train.precision"},
    {" logging_steps ", "train.log_every"},
    {" eval_steps ", "train.eval_every"},
    {" learning_rate ", "optimizer.lr"},
    {" lr_scheduler lr_scheduler_type ", "optimizer.schedule"},
    {" warmup_ratio ", "optimizer.warmup_steps"},
    {" max_grad_norm ", "optimizer.clip_norm"},
    {" optim ", "optimizer.name"},
    {" adam_beta1 ", "optimizer.beta1"},
    {" adam_beta2 ", "optimizer.beta2"},
    {" adam_epsilon ", "optimizer.eps"},
    {" router_aux_loss_coef ", "moe.balance_weight"},
    {" save_steps ", "checkpoint.every"},
    {" save_total_limit ", "checkpoint.keep"},
    {" fsdp ", "parallel.shard_weights"},
};

// Here `ours` is a sentence.
constexpr ForeignKey needless_keys[] = {
    {" lora.dropout lora_dropout ", "adapters have no dropout, so leave it out"},
    {" gradient_accumulation_steps ",
     "train.batch_size is a whole step's sequences over all ranks, and accumulation follows from "
     "it"},
    {" train_on_inputs assistant_only_loss completion_only_loss ",
     "only the assistant's turns are trained, so leave it out"},
    {" flash_attention attn_implementation ", "the fastest attention is used, so leave it out"},
    {" resume_from_checkpoint ", "the same command resumes a run; see also train.branch_from"},
    {" chat_template ", "the template is the tokenizer's; data.tokenizer names another"},
};

std::string section_of(const std::string& key) { return key.substr(0, key.find('.')); }
std::string leaf_of(const std::string& key) { return key.substr(key.rfind('.') + 1); }

std::string nearest_known(const std::string& key) {
  const std::string leaf = leaf_of(key);
  std::string best;
  int lowest = 2 * std::clamp(static_cast<int>(leaf.size()) / 3, 1, 3) + 2;
  const auto consider = [&](const std::string& candidate, int cost) {
    if (cost >= lowest) return;
    lowest = cost;
    best = candidate;
  };
  for (const std::string& known : known_keys()) {
    const int moved = section_of(known) == section_of(key) ? 0 : 1;
    consider(known, 2 * edit_distance(key, known));
    consider(known, 2 * edit_distance(leaf, leaf_of(known)) + moved);
    if (leaf.size() > 3 && leaf_of(known).find(leaf) != std::string::npos)
      consider(known, 2 + moved);
    if (leaf == key) consider(section_of(known), 2 * edit_distance(key, section_of(known)) - 1);
  }
  return best;
}

}  // namespace

std::string hint_for(const std::string& key) {
  if (key.size() > 100) return "";
  const auto is_meant = [&](const ForeignKey& foreign) {
    const auto has = [&](const std::string& name) {
      return foreign.names.find(" " + name + " ") != std::string_view::npos;
    };
    return has(key) || has(leaf_of(key));
  };
  if (const auto* found = std::ranges::find_if(needless_keys, is_meant);
      found != std::end(needless_keys))
    return concat("; ", found->ours);
  const auto* found = std::ranges::find_if(translated_keys, is_meant);
  const std::string best =
      found == std::end(translated_keys) ? nearest_known(key) : std::string(found->ours);
  return best.empty() ? "" : concat("; did you mean ", best, "?");
}

}  // namespace conclave

#include "core/formats/families/foreign_tensors.h"

#include "core/util/text.h"

namespace conclave {
namespace {

class Lister {
 public:
  Lister(const ModelConfig& model, const MoeConfig& moe, Naming naming)
      : model_(model), moe_(moe), naming_(naming), dim_(model.emb_dim) {}

  std::vector<ForeignTensor> list() {
    add("token_embedding", "model.embed_tokens.weight", "token_embd", {model_.vocab_size, dim_});
    if (model_.positions == Positions::learned) {
      add("position_embedding", "model.embed_positions.weight", "", {model_.context_length, dim_});
    }
    for (int64_t layer = 0; layer < model_.num_layers; ++layer) {
      ours_ = layer_prefix(layer);
      theirs_ = concat(naming_ == Naming::gguf ? "blk." : "model.layers.", layer, ".");
      add_attention();
      add_moe();
    }
    ours_ = theirs_ = "";
    add("final_norm", "model.norm.weight", "output_norm", {dim_});
    if (!model_.tie_embeddings) add("head", "lm_head.weight", "output", {model_.vocab_size, dim_});
    return std::move(tensors_);
  }

 private:
  ForeignTensor& add(const std::string& parameter, const std::string& hugging_face,
                     const std::string& gguf, const std::vector<int64_t>& shape,
                     int64_t start = 0) {
    const StoredTensor stored{theirs_ + (naming_ == Naming::gguf ? gguf + ".weight" : hugging_face),
                              shape};
    return tensors_.emplace_back(
        ForeignTensor{stored, {{ours_ + parameter, start, stored.size()}}, shape.size() == 1});
  }

  void add_attention() {
    add("attention_norm", "input_layernorm.weight", "attn_norm", {dim_});
    int64_t first_row = 0;
    for (const char part : {'q', 'k', 'v'}) {
      const int64_t rows = (part == 'q' ? model_.num_heads : model_.num_kv_heads) * model_.head_dim;
      const std::string name = concat("self_attn.", part, "_proj.");
      add("attention.qkv", name + "weight", concat("attn_", part), {rows, dim_}, first_row * dim_);
      if (model_.qkv_bias) add("attention.qkv_bias", name + "bias", "", {rows}, first_row);
      first_row += rows;
    }
    if (model_.qk_norm) {
      add("attention.query_norm", "self_attn.q_norm.weight", "attn_q_norm", {model_.head_dim});
      add("attention.key_norm", "self_attn.k_norm.weight", "attn_k_norm", {model_.head_dim});
    }
    add("attention.output", "self_attn.o_proj.weight", "attn_output",
        {dim_, model_.num_heads * model_.head_dim});
  }

  void add_moe() {
    const int64_t experts = moe_.num_experts;
    const int64_t width = moe_.expert_dim;
    const int64_t size = width * dim_;
    std::vector<std::string> halves{"up"};
    if (moe_.activation == Activation::swiglu) halves = {"gate", "up"};
    const auto start_of = [&](int64_t expert, int64_t half) {
      return (expert * std::ssize(halves) + half) * size;
    };
    add("moe_norm", "post_attention_layernorm.weight", "ffn_norm", {dim_});
    if (naming_ != Naming::dense) {
      add("moe.router", "mlp.gate.weight", "ffn_gate_inp", {experts, dim_}).needs_fp32 = true;
    }
    if (moe_.selection_bias) add("moe.selection_bias", "mlp.selection_bias", "", {experts});
    if (const int64_t shared = moe_.shared_experts * width; shared > 0) {
      for (int64_t half = 0; half < std::ssize(halves); ++half) {
        add("moe.shared.up", "mlp.shared_experts." + halves[half] + "_proj.weight", "",
            {shared, dim_}, half * shared * dim_);
      }
      add("moe.shared.down", "mlp.shared_experts.down_proj.weight", "", {dim_, shared});
    }
    if (naming_ == Naming::fused) {
      add("moe.experts.up", "mlp.experts.gate_up_proj", "", {experts, 2 * width, dim_});
      add("moe.experts.down", "mlp.experts.down_proj", "", {experts, dim_, width});
    } else if (naming_ == Naming::gguf) {
      for (int64_t half = 0; half < std::ssize(halves); ++half) {
        auto& runs = add("", "", "ffn_" + halves[half] + "_exps", {experts, width, dim_}).runs;
        runs.clear();
        for (int64_t e = 0; e < experts; ++e)
          runs.push_back({ours_ + "moe.experts.up", start_of(e, half), size});
      }
      add("moe.experts.down", "", "ffn_down_exps", {experts, dim_, width});
    } else {
      for (int64_t e = 0; e < experts; ++e) {
        const std::string name = naming_ == Naming::dense ? "mlp." : concat("mlp.experts.", e, ".");
        for (int64_t half = 0; half < std::ssize(halves); ++half) {
          add("moe.experts.up", name + halves[half] + "_proj.weight", "", {width, dim_},
              start_of(e, half));
        }
        add("moe.experts.down", name + "down_proj.weight", "", {dim_, width}, e * size);
      }
    }
  }

  const ModelConfig& model_;
  const MoeConfig& moe_;
  Naming naming_;
  int64_t dim_;
  std::string ours_;  // prefixes of the present layer
  std::string theirs_;
  std::vector<ForeignTensor> tensors_;
};

}  // namespace

std::vector<ForeignTensor> list_foreign_tensors(const ModelConfig& model, const MoeConfig& moe,
                                                Naming naming) {
  return Lister(model, moe, naming).list();
}

void write_tensor(const ForeignTensor& tensor, const TensorSource& weights, OutputFile& file) {
  constexpr int64_t piece = int64_t{1} << 20;
  std::vector<float> values;
  for (const auto& [parameter, start, size] : tensor.runs) {
    for (int64_t done = 0; done < size; done += piece) {
      values.resize(std::min(piece, size - done));
      weights.read(parameter, start + done, values);
      file.write(encode_elements(values, tensor.stored.type));
    }
  }
}

std::string departure_from_qwen3(const ModelConfig& model, const MoeConfig& moe) {
  if (model.positions != Positions::rope) return "model.positions is not rope";
  if (!model.qk_norm) return "model.qk_norm is false";
  if (model.qkv_bias) return "model.qkv_bias is true";
  if (moe.activation != Activation::swiglu) return "moe.activation is not swiglu";
  if (moe.scoring != Scoring::softmax) return "moe.scoring is not softmax";
  if (moe.selection_bias) return "moe.selection_bias is true";
  if (moe.top_groups < moe.num_groups) return "moe.top_groups is below moe.num_groups";
  if (moe.shared_experts > 0) return "moe.shared_experts is not 0";
  return "";
}

}  // namespace conclave

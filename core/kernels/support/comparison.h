#pragma once

// Runs kernels on seeded inputs beside the reference. `conclave doctor` and the tests both use it.

#include "core/kernels/kernels.h"

namespace conclave {

// The sizes and options of one comparison.
struct KernelCase {
  uint64_t seed = 1;
  int64_t sequences = 2;
  int64_t length = 96;
  int64_t width = 320;
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t head_dim = 64;
  int64_t experts = 8;
  int64_t top_k = 2;
  int64_t expert_width = 128;
  int64_t vocabulary = 1001;
  Activation activation = Activation::swiglu;
  RouterConfig router;  // `experts` and `top_k` above take the place of its own
  bool rope = true;
  bool qk_norm = true;
  bool bias = true;
  float dropout = 0.25F;
  bool exact_gradients = false;
  int64_t rope_dim = head_dim;
  int64_t value_dim = head_dim;
  int64_t window = 0;
  bool sinks = false;
  bool expert_bias = false;
  int64_t lora_rank = 0;       // if above 0, the experts are frozen and have adapters
  bool has_documents = false;  // of random lengths, in place of the sequences
  float logit_cap = 0;
  RecurrentShape recurrent{Recurrence::delta, 4, 2, 32, 48, 4};
  // Of each matrix of a projection, an expert or the head whose rows are whole blocks of it.
  std::optional<ElementType> format;

  // Small, with odd and aligned sizes, sizes of one, and any mix of options.
  static KernelCase random(uint64_t seed);

  // Over 1,000 rows for each expert in use: LibTorch has another grouped kernel for large groups.
  static KernelCase crowded();

  // Packed documents with a window and sinks, and adapters whose rank takes several steps along K.
  static KernelCase fine_tuning();

  // Like `random`, with every matrix in this format. Every other seed has only a few tokens.
  static KernelCase quantised(ElementType format, uint64_t seed);

  // Some of those, and two whose rows span several of a product's blocks.
  static std::vector<KernelCase> all_quantised(ElementType format);
};

struct Deviation {
  std::string operation;
  std::string worst_output;
  double error;  // the largest difference, over the largest reference value
  double tolerance;
  std::string exception;  // if the operation threw one; the error is then infinite

  [[nodiscard]] bool passed() const { return error <= tolerance; }
};

// Forward and backward of each operation, or of those that are named, against the reference in fp32
// on the CPU.
std::vector<Deviation> compare_with_reference(const Kernels& kernels, at::Device device,
                                              at::ScalarType type, const KernelCase& sizes,
                                              const std::vector<std::string>& operations = {});

}  // namespace conclave

#pragma once

#include "core/model/layers/layer.h"

namespace conclave {

// The embeddings or the head. With lora.tokens it is frozen but for those tokens' rows, which are a
// parameter of their own.
class TokenMatrix {
 public:
  // If it does not `exist`, nothing may be called.
  TokenMatrix(const LayerContext& context, const std::string& name, bool exists);

  // The trained rows are first written into the frozen matrix, which may have been gathered anew.
  [[nodiscard]] const Weight& weight() const;

  // Adds to the gradient of the embeddings, for `inputs` [N].
  void add_embedding_gradient(const Tensor& d_embedded, const Tensor& inputs) const;

  // Adds to the trained rows' gradient what the head's kernel leaves out for a frozen matrix. The
  // arguments are that kernel's, and its losses.
  void add_head_gradient(const Tensor& x, const Tensor& targets, const Tensor& scale,
                         const Tensor& losses, float cap) const;

  // For another loss: the trained rows, and their tokens as int64. Undefined if there are none.
  [[nodiscard]] const Weight& rows() const { return rows_; }
  [[nodiscard]] const Tensor& tokens() const { return tokens_; }

 private:
  // [N, tokens] bool.
  [[nodiscard]] Tensor matches(const Tensor& ids) const { return ids.unsqueeze(1).eq(tokens_); }

  const Kernels& kernels_;
  const AdapterSwitch& switch_;
  Tensor& base_rows_;  // undefined until they are first replaced
  const Weight& matrix_;
  const Weight& rows_;
  Tensor tokens_;  // int64
};

}  // namespace conclave

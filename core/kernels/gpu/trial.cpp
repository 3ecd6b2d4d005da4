#include "core/kernels/gpu/trial.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/util/accumulate.h>

#include <iomanip>
#include <map>

#include "core/elements/elements.h"
#include "core/util/text.h"

namespace conclave::gpu {
namespace {

// Of the largest reference value. Both sides round their intermediate results to bf16.
constexpr double tolerance = 3e-2;

// Surrounds each output with guard values, and fills it with NaN.
class GuardedRunner final : public Runner {
 public:
  explicit GuardedRunner(SharedRunner real) : real_(std::move(real)) {}

  void run(const warp::Kernel& kernel, int64_t warps) const override { real_->run(kernel, warps); }
  void run(const tile::Product& product) const override { real_->run(product); }
  void multiply(const Tensor& left, const Tensor& right, const Tensor& out,
                bool add) const override {
    real_->multiply(left, right, out, add);
  }
  Tensor grouped_product(const Tensor& left, const Tensor& right,
                         const Tensor& ends) const override {
    return real_->grouped_product(left, right, ends);
  }
  bool has_grouped_product() const override { return real_->has_grouped_product(); }
  double seconds_for(const std::function<void()>& work) const override {
    return real_->seconds_for(work);
  }

  Tensor new_output(const Tensor& neighbour, at::IntArrayRef shape,
                    at::ScalarType type) const override {
    const int64_t size = c10::multiply_integers(shape);
    const int64_t guard = round_up(2 * shape.back(), 64);
    const Tensor all = allocate(neighbour, {guard + size + guard}, type).fill_(guard_value);
    guards_.insert(guards_.end(), {all.slice(0, 0, guard), all.slice(0, guard + size)});
    return all.narrow(0, guard, size).fill_(NAN).view(shape);
  }

  // Checks and forgets the guards of all outputs so far.
  [[nodiscard]] bool guards_are_intact() const {
    return std::ranges::all_of(std::exchange(guards_, {}), [](const Tensor& guard) {
      return guard.eq(guard_value).all().item<bool>();
    });
  }

 private:
  static constexpr double guard_value = -77;

  SharedRunner real_;
  mutable std::vector<Tensor> guards_;
};

using Outputs = std::map<std::string, Tensor>;

// Gives a weight a gradient buffer, if it is defined.
using WithGradient = std::function<Weight(const Tensor& value)>;

// A forward and a backward pass on fixed inputs.
struct Case {
  std::string name;
  std::function<Outputs(const Kernels&, const WithGradient&)> run;
};

// The values are small whole numbers times a power of two, so a first product is exact in any order
// of its sums. Otherwise ReLU's slope would differ wherever a sum is within rounding of zero.
Tensor random_bf16(at::IntArrayRef shape, at::Device device, double deviation = 1) {
  const double unit = std::exp2(std::round(std::log2(deviation)) - 2);
  return at::empty(shape, at::device(device).dtype(at::kBFloat16))
      .normal_(0, 4)
      .round_()
      .mul_(unit);
}

Tensor random_weight(at::IntArrayRef shape, at::Device device) {
  return random_bf16(shape, device, 1 / std::sqrt(static_cast<double>(shape.back())));
}

// Returns [rows, k] choices, and the number that are not -1.
std::pair<Tensor, int64_t> choices(int64_t rows, int64_t top_k, at::Device device,
                                   const std::function<int64_t(int64_t row, int64_t j)>& choose) {
  std::vector<int32_t> chosen(rows * top_k);
  for (int64_t i = 0; i < rows * top_k; ++i)
    chosen[i] = static_cast<int32_t>(choose(i / top_k, i % top_k));
  return {at::tensor(chosen, at::kInt).view({rows, top_k}).to(device),
          std::ssize(chosen) - std::ranges::count(chosen, -1)};
}

// The values of random experts, which get their gradient buffers in each pass.
class TrialExperts {
 public:
  TrialExperts(const TrialShape& shape, at::Device device) {
    const int64_t halves = is_gated(shape.activation) ? 2 : 1;
    // Halving keeps the sums clear of the clamps, where rounding to bf16 would switch a slope off.
    up_ = {random_weight({shape.experts, halves * shape.expert_width, shape.routed_width}, device)};
    up_.matrix.mul_(0.5);
    down_ = {random_weight({shape.experts, shape.routed_width, shape.expert_width}, device)};
    for (Projection* one : {&up_, &down_}) {
      const int64_t out = one->matrix.size(1);
      if (shape.expert_bias) one->bias = random_bf16({shape.experts, out}, device, 0.25);
      if (shape.lora_rank == 0) continue;
      one->a = random_weight({shape.experts, shape.lora_rank, one->matrix.size(2)}, device);
      one->b = random_weight({shape.experts, out, shape.lora_rank}, device).mul_(0.5);
    }
    up_.quantise(shape.up_format);
    down_.quantise(shape.down_format);
  }

  [[nodiscard]] ExpertWeights weights(Activation activation, bool has_adapters,
                                      const WithGradient& with_gradient) const {
    const auto base = [&](const Tensor& value) {
      return up_.a.defined() ? Weight{value} : with_gradient(value);
    };
    const auto matrix = [&](const Projection& one) {
      return one.format ? Weight{.value = one.matrix, .format = one.format} : base(one.matrix);
    };
    const auto adapter = [&](const Projection& one) {
      return has_adapters ? Adapter{with_gradient(one.a), with_gradient(one.b), 0.5} : Adapter{};
    };
    return {matrix(up_),      matrix(down_), activation,    base(up_.bias),
            base(down_.bias), adapter(up_),  adapter(down_)};
  }

 private:
  struct Projection {
    Tensor matrix;
    Tensor bias;
    Tensor a;
    Tensor b;
    std::optional<ElementType> format;

    // Encoding is slow, so the stack is made of a prime number of rows, over and over.
    void quantise(ElementType type) {
      if (!is_quantised(type)) return;
      const Tensor rows = matrix.flatten(0, 1).slice(0, 0, 509).to(at::kCPU, at::kFloat);
      const Tensor bytes = allocate(rows, {rows.size(0), bytes_of(type, rows.size(1))}, at::kByte);
      encode_elements({pointer<float>(rows), static_cast<size_t>(rows.numel())}, type,
                      static_cast<char*>(bytes.data_ptr()));
      const int64_t all = matrix.size(0) * matrix.size(1);
      matrix = bytes.repeat({ceil_div(all, rows.size(0)), 1})
                   .slice(0, 0, all)
                   .unflatten(0, {matrix.size(0), -1})
                   .to(matrix.device());
      format = type;
    }
  };

  Projection up_;
  Projection down_;
};

Outputs run_experts(const ExpertsKernel& kernel, const ExpertBatch& batch,
                    const ExpertWeights& weights, const Tensor& d_output) {
  const ExpertOutput output = kernel.forward(batch, weights);
  if (!d_output.defined()) return {{"the output", output.rows}};
  const ExpertGradients gradients =
      kernel.backward(d_output, batch, output.saved, weights, nullptr);
  return {{"the output", output.rows},
          {"the input's gradient", gradients.rows},
          {"the gates' gradient", gradients.gates},
          {"the up projection's gradient", weights.up.grad},
          {"the down projection's gradient", weights.down.grad},
          {"the up bias's gradient", weights.up_bias.grad},
          {"the down bias's gradient", weights.down_bias.grad},
          {"the gradient of the up adapter's A", weights.up_adapter.a.grad},
          {"the gradient of the up adapter's B", weights.up_adapter.b.grad},
          {"the gradient of the down adapter's A", weights.down_adapter.a.grad},
          {"the gradient of the down adapter's B", weights.down_adapter.b.grad}};
}

// The first case is the one to time.
std::vector<Case> expert_cases(const TrialShape& shape, at::Device device) {
  const TrialExperts values(shape, device);
  // A sum with an adapter's term is rounded, so ReLU's slope would differ near zero. Adapters are
  // then tried with GELU, and ReLU by itself.
  // Decoded weights are rounded too, so with them it is not tried.
  const bool is_decoded = is_quantised(shape.up_format);
  const bool tries_relu_apart =
      (shape.lora_rank > 0 || is_decoded) && shape.activation == Activation::relu;
  std::vector<Case> cases;
  const auto add = [&](const std::string& name, const std::pair<Tensor, int64_t>& chosen) {
    const Tensor& experts = chosen.first;
    const ExpertBatch batch{random_bf16({experts.size(0), shape.routed_width}, device), experts,
                            allocate(experts, experts.sizes(), at::kFloat).uniform_(0.5, 1),
                            chosen.second};
    const Tensor d_output = shape.is_inference ? Tensor() : random_bf16(batch.rows.sizes(), device);
    const auto add_with = [&](Activation activation, bool has_adapters) {
      cases.push_back({name, [=](const Kernels& kernels, const WithGradient& with_gradient) {
                         const WithGradient frozen = [](const Tensor& x) { return Weight{x}; };
                         return run_experts(
                             *kernels.experts, batch,
                             values.weights(activation, has_adapters,
                                            shape.is_inference ? frozen : with_gradient),
                             d_output);
                       }});
    };
    add_with(tries_relu_apart ? Activation::gelu : shape.activation, shape.lora_rank > 0);
    if (tries_relu_apart && !is_decoded) add_with(Activation::relu, false);
  };
  add("even loads", choices(shape.tokens, shape.top_k, device, [&](int64_t row, int64_t j) {
        return (static_cast<int64_t>(random_bits(1, row) >> 1) % shape.experts + j) % shape.experts;
      }));
  add("one expert taking all",
      choices(shape.tokens, 1, device, [&](int64_t, int64_t) { return shape.experts - 1; }));

  // With few experts, these sizes take several cases. Every second row has no expert.
  constexpr std::array sizes{1, 0, tile::tile_rows - 1, tile::tile_rows, tile::tile_rows + 1};
  for (int64_t first = 0; first < std::ssize(sizes); first += shape.experts) {
    std::vector<int64_t> owners;
    for (int64_t e = 0; e < shape.experts && first + e < std::ssize(sizes); ++e) {
      owners.insert(owners.begin(), sizes[first + e], e);
    }
    if (owners.empty()) continue;
    add("groups of 0, 1 and about 128 rows",
        choices(2 * std::ssize(owners), 1, device,
                [&](int64_t row, int64_t) { return row % 2 == 0 ? -1 : owners[row / 2]; }));
  }
  return cases;
}

std::vector<Case> head_cases(const TrialShape& shape, at::Device device) {
  const Tensor weight = random_weight({shape.vocabulary, shape.width}, device);
  std::vector<Case> cases;
  // The head repeats itself after 4,096 tokens, and the reference holds all logits in fp32.
  for (const int64_t tokens :
       {std::min<int64_t>(shape.tokens, 4096), int64_t{tile::tile_rows + 1}}) {
    const Tensor x = random_bf16({tokens, shape.width}, device);
    const Tensor targets =
        choices(tokens, 1, device, [&](int64_t row, int64_t) {
          return static_cast<int64_t>(random_bits(1, row) >> 1) % shape.vocabulary;
        }).first.flatten();
    const Tensor scale = allocate(x, {}, at::kFloat).fill_(0.5);
    cases.push_back(
        {plural(tokens, "token"), [=](const Kernels& kernels, const WithGradient& with_gradient) {
           const Weight head = with_gradient(weight);
           const HeadResult result = kernels.head->run(x, head, targets, scale, shape.logit_cap);
           return Outputs{{"the loss", result.losses},
                          {"the input's gradient", result.d_x},
                          {"the weight's gradient", head.grad}};
         }});
  }
  return cases;
}

// In pieces, since a gradient may take much of the GPU's memory. It is NaN if `actual` has one.
// The error is relative to the largest expected value, or to `least_scale` if that is more.
double relative_error(const Tensor& actual, const Tensor& expected, double least_scale) {
  constexpr int64_t piece = int64_t{1} << 26;
  double error = 0;
  double largest = least_scale;
  for (int64_t begin = 0; begin < expected.numel() && !std::isnan(error); begin += piece) {
    const auto part = [&](const Tensor& all) {
      return all.flatten().slice(0, begin, begin + piece).to(at::kFloat);
    };
    error = std::max(part(actual).sub(part(expected)).abs_().max().item<double>(), error);
    largest = std::max(largest, part(expected).abs().max().item<double>());
  }
  return error / largest;
}

std::string find_fault(const Case& test, const Kernels& fused, const GuardedRunner& runner,
                       at::ScalarType gradient_type) {
  const auto outputs_of = [&](const Kernels& kernels, at::ScalarType type) {
    Outputs outputs = test.run(kernels, [&](const Tensor& value) {
      if (!value.defined()) return Weight{};
      return Weight{value, runner.new_output(value, value.sizes(), type).fill_(1)};
    });
    std::erase_if(outputs, [](const auto& output) { return !output.second.defined(); });
    return outputs;
  };
  const Outputs first = outputs_of(fused, gradient_type);
  if (!runner.guards_are_intact()) return "it wrote outside its outputs";
  for (const auto& [name, expected] : outputs_of(reference_kernels(), at::kFloat)) {
    // A gate's gradient is a row of the output times random numbers. A few may all be near zero.
    const double least_scale =
        name == "the gates' gradient"
            ? first.at("the output").to(at::kFloat).norm(2, 1).max().item<double>()
            : 1e-30;
    const double error = relative_error(first.at(name), expected, least_scale);
    if (!(error <= tolerance)) return concat(name, " is off by ", std::setprecision(2), error);
  }
  std::ignore = runner.guards_are_intact();  // frees the reference's gradients
  for (const auto& [name, again] : outputs_of(fused, gradient_type)) {
    if (!again.equal(first.at(name))) return name + " differs between two runs";
  }
  return runner.guards_are_intact() ? "" : "it wrote outside its outputs";
}

// The fastest of a few passes, after one that warms up.
double seconds_for(const Case& test, const Kernels& kernels, const Runner& runner,
                   at::ScalarType gradient_type) {
  std::map<const void*, Tensor> gradients;
  const WithGradient kept = [&](const Tensor& value) {
    if (!value.defined()) return Weight{};
    Tensor& grad = gradients[value.data_ptr()];
    if (!grad.defined()) grad = allocate(value, value.sizes(), gradient_type).zero_();
    return Weight{value, grad};
  };
  test.run(kernels, kept);
  double fastest = INFINITY;
  for (int pass = 0; pass < 3; ++pass) {
    fastest = std::min(fastest, runner.seconds_for([&] { test.run(kernels, kept); }));
  }
  return fastest;
}

}  // namespace

TrialResult run_trial(Fusable operation, const TrialShape& shape, const SharedRunner& runner,
                      at::Device device) {
  const GpuOptions fusing{.uses_cutlass = {true, true}};
  const at::ScalarType gradient_type = shape.exact_gradients ? at::kDouble : at::kFloat;
  const std::vector<Case> cases =
      operation == Fusable::experts ? expert_cases(shape, device) : head_cases(shape, device);
  const auto guarded = std::make_shared<GuardedRunner>(runner);
  for (const Case& test : cases) {
    const std::string fault =
        find_fault(test, make_kernels("", guarded, fusing), *guarded, gradient_type);
    if (!fault.empty()) return {concat("with ", test.name, ", ", fault)};
  }
  return {"", seconds_for(cases[0], make_kernels("", runner, fusing), *runner, gradient_type),
          seconds_for(cases[0], make_kernels("", runner, {}), *runner, gradient_type)};
}

}  // namespace conclave::gpu

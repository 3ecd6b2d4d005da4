#include "core/kernels/cpu/kernels.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "core/elements/elements.h"
#include "core/kernels/cpu/instruction_sets.h"
#include "core/kernels/device.h"
#include "core/kernels/support/comparison.h"

namespace conclave {
namespace {

std::vector<std::string> implementations() {
  std::vector<std::string> names{"OnGpu", "FusedOnGpu"};
  for (const cpu::Routines* simd : cpu::supported_routines()) names.emplace_back(simd->name);
  return names;
}

class Tuned : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam().ends_with("OnGpu")) {
      if (gpu_count() == 0) GTEST_SKIP() << "there is no GPU";
      const auto gpu = open_gpu(0);
      const bool fuses = GetParam() == "FusedOnGpu";
      if (fuses && !gpu->cutlass_runner()) GTEST_SKIP() << "this build has no CUTLASS";
      kernels = gpu->tuned_kernels({.uses_cutlass = {fuses, fuses}});
      device = gpu->location();
      ASSERT_NE(kernels.name, reference_kernels().name);
    }
    for (const cpu::Routines* simd : cpu::supported_routines()) {
      if (simd->name == GetParam()) kernels = cpu::make_kernels(*simd);
    }
  }

  void expect_agreement(const KernelCase& sizes, at::ScalarType type,
                        const std::vector<std::string>& operations = {}) const {
    for (const Deviation& found :
         compare_with_reference(kernels, device, type, sizes, operations)) {
      EXPECT_TRUE(found.passed()) << found.operation << ", " << found.worst_output << ", " << type
                                  << ", seed " << sizes.seed << ": " << found.error << " "
                                  << found.exception;
    }
  }

  [[nodiscard]] Routing route(const Tensor& logits, int64_t top_k) const {
    return kernels.router->forward(logits.to(device), {{logits.size(1), top_k, false, top_k > 1}});
  }

  Kernels kernels;
  at::Device device = at::kCPU;
};

TEST_P(Tuned, MatchesTheReferenceOnRandomShapes) {
  for (uint64_t seed = 1; seed <= 24; ++seed) {
    if (GetParam() != "FusedOnGpu") expect_agreement(KernelCase::random(seed), at::kFloat);
    expect_agreement(KernelCase::random(seed), at::kBFloat16);
  }
}

TEST_P(Tuned, MatchesTheReferenceAcrossBlockBoundaries) {
  const KernelCase wide{.sequences = 1,
                        .length = 5,
                        .width = GetParam() == "FusedOnGpu" ? 1096 : 1100,
                        .heads = 2,
                        .kv_heads = 1,
                        .head_dim = 600,
                        .experts = 3,
                        .expert_width = 1056,
                        .vocabulary = 5000};
  const KernelCase tall{.sequences = 7,
                        .length = 600,
                        .width = 8,
                        .heads = 1,
                        .kv_heads = 1,
                        .head_dim = 8,
                        .experts = 2,
                        .top_k = 1,
                        .expert_width = 8,
                        .vocabulary = 9};
  for (const KernelCase& sizes : {wide, tall}) {
    expect_agreement(sizes, at::kBFloat16);
    if (GetParam() != "FusedOnGpu") expect_agreement(sizes, at::kFloat);
  }
  if (!device.is_cpu()) expect_agreement(KernelCase::crowded(), at::kBFloat16);
  expect_agreement(KernelCase::fine_tuning(), at::kBFloat16);
}

TEST_P(Tuned, QuantisedWeightsActAsTheirDecodedValues) {
  for (const ElementFormat& format : element_formats()) {
    if (!can_be_held(format.type)) continue;
    SCOPED_TRACE(format.name);
    for (const KernelCase& sizes : KernelCase::all_quantised(format.type)) {
      const std::vector<std::string> operations{"linear", "experts", "rows", "head"};
      if (GetParam() != "FusedOnGpu") expect_agreement(sizes, at::kFloat, operations);
      expect_agreement(sizes, at::kBFloat16, operations);
    }
  }
}

TEST_P(Tuned, TheRouterChoosesAmongManyExpertsAsAStableSortDoes) {
  const Tensor logits = at::arange(50 * 203, at::kFloat).square().remainder(31).view({50, 203});
  const Tensor order = logits.argsort(/*stable=*/true, 1, /*descending=*/true);
  for (const int64_t top_k : {1, 9, 203}) {
    EXPECT_TRUE(route(logits, top_k).experts.cpu().to(at::kLong).equal(order.narrow(1, 0, top_k)));
  }
}

TEST_P(Tuned, TheHeadIsRightForLossesFromAlmostZeroToHundreds) {
  const Tensor x =
      at::tensor({1.0F, 12.0F, -40.0F, -70.0F, -300.0F}).view({-1, 1}).mul(at::eye(8)[0]);
  const Tensor weight = at::zeros({300, 8});
  weight[7][0] = 1;
  weight.select(1, 1).copy_(at::arange(300).remainder(3));
  const auto run = [&](const Kernels& with, at::Device on, at::ScalarType type) {
    const Weight head{weight.to(on, type), at::zeros({300, 8}).to(on)};
    const Tensor targets = at::full({5}, 7, at::kInt).to(on);
    const HeadResult result =
        with.head->run(x.to(on, type), head, targets, at::full({}, 0.5F).to(on), 0);
    EXPECT_TRUE(with.head->run(x.to(on, type), head, targets, {}, 0).losses.equal(result.losses));
    return std::array{result.losses.cpu(), result.d_x.cpu().to(at::kFloat), head.grad.cpu()};
  };
  const auto expected = run(reference_kernels(), at::kCPU, at::kFloat);
  const auto actual = run(kernels, device, at::kBFloat16);
  EXPECT_TRUE(actual[0].allclose(expected[0], 1e-3, 1e-6)) << actual[0];
  EXPECT_TRUE(actual[1].allclose(expected[1], 2e-2, 2e-3)) << actual[1];
  EXPECT_TRUE(actual[2].allclose(expected[2], 2e-2, 2e-3));
}

// There are more targets than in a chunk of any head.
TEST_P(Tuned, TheHeadGivesEachTargetItsOwnScale) {
  at::manual_seed(1);
  constexpr int64_t tokens = 4100;
  const Tensor x = at::randn({tokens, 8}).to(at::kBFloat16);
  const Tensor weight = at::randn({16, 8}).to(at::kBFloat16);
  const Tensor targets = at::randint(16, {tokens}, at::kInt);
  const Tensor scales = at::randn({tokens});
  const auto run = [&](const Kernels& with, at::Device on, at::ScalarType type) {
    const Weight head{weight.to(on, type), at::zeros({16, 8}).to(on)};
    const HeadResult result =
        with.head->run(x.to(on, type), head, targets.to(on), scales.to(on), 0);
    return std::array{result.d_x.cpu().to(at::kFloat), head.grad.cpu()};
  };
  const auto expected = run(reference_kernels(), at::kCPU, at::kFloat);
  const auto actual = run(kernels, device, at::kBFloat16);
  for (const size_t i : {0, 1})
    EXPECT_LT((actual[i] - expected[i]).norm().item<float>(),
              0.02 * expected[i].norm().item<float>());
}

TEST_P(Tuned, ACacheFilledInPiecesGivesTheOutputOfOnePass) {
  at::manual_seed(1);
  constexpr int64_t length = 150;
  for (const auto [heads, window, head_dim, value_dim] :
       {std::array<int64_t, 4>{2, 0, 20, 9}, {12, 37, 20, 9}, {12, 0, 16, 16}, {2, 37, 16, 16}}) {
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
      const Tensor angles = at::randn({length, 4});
      const auto weight = [](int64_t size) { return Weight{at::randn({size}), {}}; };
      const AttentionSpec whole{.length = length,
                                .heads = heads,
                                .kv_heads = 2,
                                .head_dim = head_dim,
                                .rope = at::cat({angles.cos(), angles.sin()}, 1),
                                .query_norm = weight(head_dim),
                                .key_norm = weight(head_dim),
                                .eps = 1e-6F,
                                .value_dim = value_dim,
                                .window = window,
                                .sinks = window > 0 ? weight(heads) : Weight{}};
      const Tensor qkv = at::randn({length, whole.qkv_width()}).to(type);
      const Tensor expected =
          reference_kernels().attention->forward(qkv.to(at::kFloat), whole).output;
      const std::vector<Tensor> pages =
          at::full({2, 2, page_tokens, head_dim + value_dim}, NAN).to(device, type).unbind();
      const std::unique_ptr<Device> place = device.is_cpu() ? open_cpu() : open_gpu(0);
      AttentionSpec spec = whole;
      for (Weight* own : {&spec.query_norm, &spec.key_norm, &spec.sinks}) {
        if (own->defined()) own->value = own->value.to(device);
      }
      spec.rope = whole.rope.to(device);
      for (int64_t begin = 0; const int64_t end : {3, 4, 90, 91, 140, 150}) {
        const Tensor fresh = qkv.slice(0, begin, end).to(device);
        const KeyValueCache cache{*place,
                                  {{begin, end - begin, pages}},
                                  at::arange(begin, end, at::kInt).to(device),
                                  head_dim};
        kernels.attention->append(fresh, spec, cache);
        const Tensor actual = kernels.attention->attend(fresh, spec, cache).cpu().to(at::kFloat);
        const double tolerance = type == at::kFloat ? 1e-4 : 4e-2;
        EXPECT_TRUE(actual.allclose(expected.slice(0, begin, end), tolerance, tolerance))
            << heads << " heads, window " << window << ", " << type << ", up to " << end;
        begin = end;
      }
    }
  }
}

TEST_P(Tuned, EqualScoresGoToTheLowestExperts) {
  const Tensor logits = at::zeros({5, 70});
  logits.select(1, 0).fill_(-0.0);
  EXPECT_TRUE(route(logits, 3).experts.cpu().equal(at::arange(3, at::kInt).expand({5, 3})));
}

TEST_P(Tuned, RoutesInFp32WhenActivationsAreBf16) {
  const Tensor x = at::ones({257, 1}, at::kBFloat16).to(device);
  const Tensor weight = at::tensor({1.0F, 1.001F}).view({2, 1}).to(device);
  const Routing routing = route(kernels.linear->forward(x, {weight}, {}), 1);
  EXPECT_TRUE(routing.counts.cpu().equal(at::tensor({0, 257}, at::kLong)));
}

TEST_P(Tuned, NanScoresStillChooseValidExperts) {
  const Tensor chosen = route(at::full({3, 5}, NAN), 5).experts.cpu();
  EXPECT_TRUE(std::get<0>(chosen.sort(1)).equal(at::arange(5, at::kInt).expand({3, 5})));
}

TEST_P(Tuned, EmptyGroupsAndSpareRowsLeaveNoTrace) {
  for (const int64_t width : {7, 8}) {
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
      at::manual_seed(1);
      const Tensor chosen = at::tensor({2, 0, -1, 2, 2, 0, 2, -1, 0, 2}, at::kInt).view({-1, 1});
      const Tensor rows = at::randn({10, width}).to(type).masked_fill(chosen < 0, NAN);
      const auto weight = [&] {
        return Weight{at::randn({4, width, width}).to(device, type),
                      at::zeros({4, width, width}).to(device)};
      };
      const ExpertWeights weights{weight(), weight(), Activation::relu};
      const ExpertBatch batch{rows.to(device), chosen.to(device), at::ones({10, 1}).to(device), 8};
      const ExpertOutput output = kernels.experts->forward(batch, weights);
      for (int64_t row = 0; row < 10; ++row) {
        const int expert = chosen[row].item<int>();
        const auto of = [&](const Weight& all) { return all.value[expert].cpu().to(at::kFloat); };
        const Tensor expected =
            expert < 0 ? at::zeros({width})
                       : of(weights.down).mv(of(weights.up).mv(rows[row].to(at::kFloat)).relu());
        EXPECT_TRUE(output.rows[row]
                        .cpu()
                        .to(at::kFloat)
                        .allclose(expected, 0, type == at::kFloat ? 1e-4 : 0.2));
      }
      const ExpertGradients gradients =
          kernels.experts->backward(batch.rows, batch, output.saved, weights, nullptr);
      EXPECT_TRUE(gradients.rows.isfinite().all().item<bool>());
      for (const Tensor& grad : {weights.up.grad, weights.down.grad}) {
        EXPECT_TRUE(
            grad.flatten(1).abs().sum(1).sign().cpu().equal(at::tensor({1.0F, 0.0F, 1.0F, 0.0F})));
      }
    }
  }
}

TEST_P(Tuned, AdamWOnlyZeroesAGradientThatIsNotFinite) {
  const auto ones = [&] { return at::ones({40}).to(device); };
  const AdamWShard shard{ones().to(at::kBFloat16), ones(), ones().to(at::kShort), ones(), ones()};
  for (const float norm : {INFINITY, NAN}) {
    shard.grad.fill_(norm);
    kernels.adamw->update(shard, {0.9F, 0.9F, 0.1F, 0.1F, 1e-8F, 0.1F, 1}, ones(),
                          at::full({}, norm).to(device));
    EXPECT_EQ(shard.grad.count_nonzero().item<int64_t>(), 0);
    for (const Tensor& kept :
         {shard.value, shard.low_bits, shard.first_moment, shard.second_moment}) {
      EXPECT_TRUE(kept.eq(1).all().item<bool>());
    }
  }
}

TEST_P(Tuned, APartGivesTheSameBitsInAnyCompany) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    at::manual_seed(1);
    const Tensor rows = at::randn({48, 16}).to(device, type);
    const Tensor chosen =
        at::rand({48, 3}).argsort(int64_t{1}).narrow(1, 0, 2).to(device, at::kInt);
    const Tensor gates = at::rand({48, 2}).to(device);
    const Tensor values = at::randn({3, 16, 16}).div(4).to(device, type);
    const auto fresh = [&](at::ScalarType sums) {
      return ExpertWeights{{values, at::zeros_like(values, sums)},
                           {values, at::zeros_like(values, sums)},
                           Activation::gelu};
    };
    const auto run = [&](int64_t begin, int64_t end, const std::vector<BatchPart>& parts,
                         const ExpertWeights& weights) {
      const ExpertBatch batch{rows.slice(0, begin, end), chosen.slice(0, begin, end),
                              gates.slice(0, begin, end), 2 * (end - begin), parts};
      const ExpertOutput output = kernels.experts->forward(batch, weights);
      return at::cat(
          {output.rows,
           kernels.experts->backward(batch.rows, batch, output.saved, weights, nullptr).rows},
          1);
    };
    const ExpertWeights together = fresh(at::kDouble);
    const ExpertWeights apart = fresh(at::kDouble);
    const Tensor both = run(0, 48, {{8, 16}, {40, 80}}, together);
    EXPECT_TRUE(run(8, 48, {{40, 80}}, apart).equal(both.slice(0, 16)));
    EXPECT_TRUE(run(0, 8, {{8, 16}}, apart).equal(both.slice(0, 0, 16)));
    EXPECT_TRUE(together.up.grad.equal(apart.up.grad) && together.down.grad.equal(apart.down.grad));

    const ExpertWeights plain = fresh(at::kFloat);
    const Tensor by_row = run(0, 48, {}, plain).to(at::kFloat);
    const double tolerance = type == at::kFloat ? 1e-4 : 0.2;
    EXPECT_TRUE(by_row.sum(0).allclose(both.to(at::kFloat).sum(0), 0, tolerance));
    EXPECT_TRUE(plain.up.grad.allclose(together.up.grad.to(at::kFloat), 0, tolerance));
  }
}

TEST_P(Tuned, ExactSumsKeepSmallTermsAndRefuseLargeOnes) {
  const Tensor sums = at::zeros({1, 3}, at::device(device).dtype(at::kDouble));
  for (const float term : {1000.0F, -1000.0F}) {
    for (const Tensor& row :
         {at::tensor({term, 2 * term, 0.0F}), at::tensor({0x1.4p-40F, 0.0F, NAN})}) {
      kernels.rows->scatter_add(row.view({1, 3}).to(device), at::zeros({1}, at::kInt).to(device),
                                sums);
    }
  }
  EXPECT_EQ(sums[0][0].item<double>(), 0x1p-39);
  EXPECT_TRUE(sums[0].slice(0, 1).isnan().all().item<bool>());
}

TEST_P(Tuned, AnExactNormDoesNotDependOnTheCut) {
  at::manual_seed(1);
  const Tensor grad = (at::randn({999}) * at::logspace(-9, 1, 999)).to(device, at::kDouble);
  const auto squares = [&](int64_t begin, int64_t end) {
    return kernels.adamw->squared_norm(grad.slice(0, begin, end));
  };
  EXPECT_TRUE(squares(0, 999).equal(squares(320, 999) + squares(0, 320)));
  for (const int64_t end : {320, 999}) {
    const auto plain = grad.slice(0, 0, end).square().sum().item<double>();
    EXPECT_NEAR(squares(0, end).sum().item<double>(), plain, plain * 1e-5);
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Tuned, testing::ValuesIn(implementations()),
                         [](const auto& named) { return named.param; });

TEST(Comparison, CatchesAKernelThatIsSlightlyWrongOrThrows) {
  struct Scaled final : RowsKernel {
    std::shared_ptr<const RowsKernel> right = reference_kernels().rows;
    [[nodiscard]] Tensor gather_sum(const Tensor& rows, const Tensor& slots) const override {
      return right->gather_sum(rows, slots) * 1.0001;
    }
    [[nodiscard]] Tensor gather_decoded(const Weight& matrix, const Tensor& indices,
                                        at::ScalarType type) const override {
      return right->gather_decoded(matrix, indices, type);
    }
    void scatter_add(const Tensor& rows, const Tensor& indices,
                     const Tensor& target) const override {
      right->scatter_add(rows, indices, target);
    }
    [[nodiscard]] SendPlan plan_send(const Tensor& experts, const Tensor& gates,
                                     const ExpertTable& table,
                                     const Tensor& counts) const override {
      return right->plan_send(experts, gates, table, counts);
    }
    [[nodiscard]] Tensor sort_choices(const Tensor& experts, const Tensor& order) const override {
      return right->sort_choices(experts, order);
    }
  };
  struct Throwing final : HeadKernel {
    [[nodiscard]] HeadResult run(const Tensor& /*x*/, const Weight& /*weight*/,
                                 const Tensor& /*targets*/, const Tensor& /*scale*/,
                                 float /*cap*/) const override {
      throw std::runtime_error("no such kernel\nand its backtrace");
    }
  };
  Kernels kernels = reference_kernels();
  kernels.rows = std::make_shared<Scaled>();
  kernels.head = std::make_shared<Throwing>();
  for (const Deviation& found : compare_with_reference(kernels, at::kCPU, at::kFloat, {})) {
    EXPECT_EQ(found.passed(), found.operation != "rows" && found.operation != "head")
        << found.operation;
    EXPECT_EQ(found.exception, found.operation == "head" ? "no such kernel" : "");
  }
}

}  // namespace
}  // namespace conclave

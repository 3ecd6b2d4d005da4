#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <omp.h>

#include <map>
#include <numeric>

#include "core/kernels/cpu/instruction_sets.h"
#include "core/kernels/cpu/kernels.h"
#include "core/kernels/device.h"
#include "core/kernels/support/comparison.h"

namespace conclave::cpu {
namespace {

constexpr std::array both_rules{Recurrence::delta, Recurrence::mamba};
constexpr std::array both_types{at::kFloat, at::kBFloat16};

using Results = std::map<std::string, Tensor>;

// One layer's weights, and random inputs for some documents. Its heads range from remembering for
// many chunks to forgetting within a few tokens.
struct PackedScan {
  PackedScan(const RecurrentShape& shape, std::vector<int64_t> lengths, at::ScalarType type)
      : lengths(std::move(lengths)) {
    at::manual_seed(1);
    const int64_t tokens = std::reduce(this->lengths.begin(), this->lengths.end());
    projected = at::randn({tokens, shape.projected_width()}).to(type);
    d_output = at::randn({tokens, shape.value_width()}).to(type);
    call = {.shape = shape,
            .conv = {at::randn({shape.channels(), shape.taps}) * 0.6},
            .conv_bias = {at::randn({shape.channels()}) * 0.3},
            .log_rate = {at::linspace(-6, 0, shape.heads)},
            .decay_bias = {at::randn({shape.heads}) - 1},
            .skip = {shape.is_delta() ? Tensor() : at::randn({shape.heads})},
            .norm = {at::randn({shape.is_delta() ? shape.value_dim : shape.value_width()})},
            .eps = 0.1F};  // a norm of almost nothing would magnify every rounding
  }

  // The weights are frozen if their gradients have no type.
  [[nodiscard]] Results run(const RecurrentKernel& kernel,
                            std::optional<at::ScalarType> gradients = at::kFloat,
                            at::Device device = at::kCPU) const {
    const DocumentLayout layout(lengths, [&](const std::vector<int32_t>& values) {
      return at::tensor(values, at::kInt).to(device);
    });
    RecurrentCall own = call;
    own.documents = &layout;
    own.length = layout.longest();
    Results results;
    for (const auto& [name, weight] : {std::pair{"conv", &own.conv},
                                       {"conv_bias", &own.conv_bias},
                                       {"log_rate", &own.log_rate},
                                       {"decay_bias", &own.decay_bias},
                                       {"skip", &own.skip},
                                       {"norm", &own.norm}}) {
      if (!weight->defined()) continue;
      weight->value = weight->value.to(device);
      if (gradients)
        results[name] = weight->grad = at::zeros(weight->value.sizes(), *gradients).to(device);
    }
    const RecurrentOutput result = kernel.forward(projected.to(device), own);
    results["output"] = result.output;
    results["d_projected"] =
        kernel.backward(d_output.to(device), projected.to(device), result, own);
    for (auto& [name, found] : results) found = found.cpu();
    return results;
  }

  [[nodiscard]] Results on_reference() const {
    PackedScan wide = *this;
    wide.projected = projected.to(at::kFloat);
    wide.d_output = d_output.to(at::kFloat);
    return wide.run(*reference_kernels().recurrent);
  }

  std::vector<int64_t> lengths;
  Tensor projected;
  Tensor d_output;
  RecurrentCall call{};
};

void expect_near(const Results& actual, const Results& expected, at::ScalarType type) {
  for (const auto& [name, wanted] : expected) {
    const double size = std::max(wanted.abs().max().item<double>(), 1.0);
    // A head's scalars are sums over all tokens, whose terms mostly cancel.
    const int slack = name == "log_rate" || name == "decay_bias" || name == "skip" ? 4 : 1;
    EXPECT_LE((actual.at(name).to(at::kFloat) - wanted).abs().max().item<double>() / size,
              slack * (type == at::kFloat ? 2e-5 : 3e-2))
        << name << ", " << type;
  }
}

// Each instruction set, and the first once more with the other precision for products of bf16.
class RecurrentOnCpu : public testing::Test {
 protected:
  RecurrentOnCpu() {
    other_precision.name = "other precision";
    other_precision.multiplies_bf16 = !other_precision.multiplies_bf16;
    forms.push_back(&other_precision);
  }

  template <class Check>
  void for_each_form(Check check) const {
    for (const Routines* simd : forms) {
      SCOPED_TRACE(simd->name);
      check(*make_recurrent(*simd));
    }
  }

  void expect_the_reference(const PackedScan& scan) const {
    const Results expected = scan.on_reference();
    for_each_form([&](const RecurrentKernel& kernel) {
      expect_near(scan.run(kernel), expected, scan.projected.scalar_type());
    });
  }

  std::vector<const Routines*> forms = supported_routines();
  Routines other_precision = *forms[0];
};

TEST_F(RecurrentOnCpu, MatchesTheReferenceAtPublishedSizesAndAtTheLimits) {
  const std::array<RecurrentShape, 5> shapes{{{Recurrence::delta, 2, 1, 128, 128, 4},
                                              {Recurrence::mamba, 8, 1, 128, 64, 4},
                                              {Recurrence::delta, 1, 1, 256, 255, most_taps},
                                              {Recurrence::mamba, 1, 1, 255, 256, 2},
                                              {Recurrence::mamba, 1, 1, 1, 1, 3}}};
  for (const RecurrentShape& shape : shapes) {
    SCOPED_TRACE(shape.key_dim);
    for (const at::ScalarType type : both_types) expect_the_reference({shape, {70}, type});
  }
}

TEST(RecurrentOnGpu, MatchesTheReferenceAtPublishedSizesAndLeaksNothingBetweenDocuments) {
  if (gpu_count() == 0) GTEST_SKIP() << "there is no GPU";
  const auto gpu = open_gpu(0);
  const auto kernel = gpu->tuned_kernels({}).recurrent;
  const auto on_gpu = [&](const PackedScan& scan) {
    return scan.run(*kernel, at::kFloat, gpu->location());
  };
  for (const RecurrentShape& shape : {RecurrentShape{Recurrence::delta, 2, 1, 128, 128, 4},
                                      RecurrentShape{Recurrence::mamba, 2, 1, 128, 64, 4}}) {
    const PackedScan scan(shape, {130}, at::kBFloat16);
    expect_near(on_gpu(scan), scan.on_reference(), at::kBFloat16);
  }
  for (const Recurrence rule : both_rules) {
    PackedScan scan({rule, 2, 1, 9, 70, 3}, {3, 129, 1, 64, 2}, at::kFloat);
    const Results before = on_gpu(scan);
    expect_near(before, scan.on_reference(), at::kFloat);
    scan.projected.slice(0, 3, 132).fill_(NAN);
    const Results after = on_gpu(scan);
    for (const char* name : {"output", "d_projected"}) {
      EXPECT_TRUE(after.at(name).slice(0, 0, 3).equal(before.at(name).slice(0, 0, 3))) << name;
      EXPECT_TRUE(after.at(name).slice(0, 132).equal(before.at(name).slice(0, 132))) << name;
    }
  }
}

// Several scans share a key, and the documents end on and around the saved states.
TEST_F(RecurrentOnCpu, MatchesTheReferenceOnLongAndShortDocuments) {
  for (const Recurrence rule : both_rules) {
    for (const at::ScalarType type : both_types)
      expect_the_reference({{rule, 10, 2, 19, 13, 4}, {3, 1030, 1, 513, 64, 512, 2}, type});
  }
}

TEST_F(RecurrentOnCpu, MatchesTheReferenceWhenFadesAreZeroOrOne) {
  for (const Recurrence rule : both_rules) {
    PackedScan scan({rule, 4, 2, 16, 12, 4}, {150}, at::kFloat);
    scan.call.log_rate.value = at::tensor({-30.0F, -3.0F, 6.0F, 80.0F});
    const Tensor decays = scan.projected.narrow(1, scan.call.shape.decay_column(), 4);
    decays.slice(0, 5, {}, 40).fill_(rule == Recurrence::delta ? 3000 : 30);
    decays.slice(0, 7, {}, 9).fill_(-200);
    expect_the_reference(scan);
  }
}

TEST_F(RecurrentOnCpu, AddsToExactSumsAndLeavesFrozenWeightsOut) {
  for (const Recurrence rule : both_rules) {
    const PackedScan scan({rule, 6, 1, 50, 9, 3}, {40, 77}, at::kFloat);
    for_each_form([&](const RecurrentKernel& kernel) {
      const Results plain = scan.run(kernel);
      expect_near(scan.run(kernel, at::kDouble), plain, at::kFloat);
      EXPECT_TRUE(scan.run(kernel, std::nullopt).at("d_projected").equal(plain.at("d_projected")));
    });
    // This comparison starts from gradients that are not zero.
    const KernelCase sizes{.length = 40, .exact_gradients = true, .recurrent = scan.call.shape};
    const Deviation found =
        compare_with_reference(make_kernels(*forms[0]), at::kCPU, at::kFloat, sizes, {"recurrent"})
            .at(0);
    EXPECT_TRUE(found.passed()) << found.worst_output << ": " << found.error << found.exception;
  }
}

// A leak of any size, even one that is multiplied by zero, would spread the neighbours' NaNs.
TEST_F(RecurrentOnCpu, ADocumentAmongNaNsGivesTheSameBitsAsAlone) {
  const std::vector<int64_t> lengths{2, 530, 1, 65, 515, 31};
  for (const Recurrence rule : both_rules) {
    for (const at::ScalarType type : both_types) {
      const PackedScan packed({rule, 5, 1, 11, 7, 4}, lengths, type);
      for_each_form([&](const RecurrentKernel& kernel) {
        for (int64_t begin = 0; const int64_t length : lengths) {
          PackedScan alone = packed;
          PackedScan among = packed;
          alone.lengths = {length};
          for (const auto input : {&PackedScan::projected, &PackedScan::d_output}) {
            alone.*input = (packed.*input).narrow(0, begin, length);
            among.*input = at::full_like(packed.*input, NAN);
            (among.*input).narrow(0, begin, length).copy_(alone.*input);
          }
          const Results actual = among.run(kernel);
          const Results expected = alone.run(kernel);
          for (const char* name : {"output", "d_projected"}) {
            EXPECT_TRUE(actual.at(name).narrow(0, begin, length).equal(expected.at(name)))
                << name << " from token " << begin;
          }
          begin += length;
        }
      });
    }
  }
}

TEST_F(RecurrentOnCpu, TheNumberOfThreadsChangesNoBit) {
  const int threads = omp_get_max_threads();
  const auto kernel = make_recurrent(*forms[0]);
  for (const Recurrence rule : both_rules) {
    const PackedScan scan({rule, 12, 2, 40, 24, 4}, {600, 9, 130}, at::kFloat);
    omp_set_num_threads(1);
    const Results expected = scan.run(*kernel);
    omp_set_num_threads(3);
    for (const auto& [name, found] : scan.run(*kernel))
      EXPECT_TRUE(found.equal(expected.at(name))) << name;
  }
  omp_set_num_threads(threads);
}

TEST_F(RecurrentOnCpu, ExtendingInPiecesGivesTheOutputOfOnePass) {
  for (const Recurrence rule : both_rules) {
    for (const at::ScalarType type : both_types) {
      const PackedScan scan({rule, 6, 1, 21, 125, 5}, {160}, type);
      const Tensor expected = scan.on_reference().at("output");
      for_each_form([&](const RecurrentKernel& kernel) {
        RecurrentCall call = scan.call;
        const RecurrentState state = blank_state(call.shape, scan.projected.options());
        std::vector<Tensor> pieces;
        for (const Tensor& piece : scan.projected.split_with_sizes({1, 2, 67, 1, 1, 9, 3, 76})) {
          call.length = piece.size(0);
          pieces.push_back(kernel.extend(piece, call, state));
        }
        expect_near({{"output", at::cat(pieces)}}, {{"output", expected}}, type);
      });
    }
  }
}

}  // namespace
}  // namespace conclave::cpu

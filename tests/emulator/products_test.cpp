// Every tiled product's real kernel, against a plain loop and bit for bit.

#include <cstring>
#include <map>
#include <optional>

#include "core/kernels/cuda/tiles.h"
#include "tests/emulator/fixture.h"

namespace conclave::emulator {
namespace {

using namespace tile;

// Small whole numbers times `unit`, in rows that are padded as the products want them.
class Matrix {
 public:
  Matrix(int rows, int columns, float unit = 1) : stride_(padded(columns)), bits_(rows * stride_) {
    static uint64_t key = 0;
    ++key;
    for (size_t i = 0; i < bits_.size(); ++i) {
      if (static_cast<int>(i % stride_) < columns) bits_[i] = to_bf16(unit * small_number(key, i));
    }
  }

  float operator()(int row, int column) const { return to_float(bits_[row * stride_ + column]); }
  Bf16* data() { return bits_.data(); }

  // Returns random blocks, and takes on their values. Sums of their products are still exact.
  const Bf16* quantise(ElementType format) {
    with_block(format, [&]<class Block>(BlockTag<Block>) {
      blocks_.resize(ceil_div(bits_.size() / Block::size * sizeof(Block), sizeof(Words)));
      for (size_t first = 0; first < bits_.size(); first += Block::size) {
        const auto block = random_block<Block>(first);
        std::memcpy(reinterpret_cast<char*>(blocks_.data()) + first / Block::size * sizeof block,
                    &block, sizeof block);
        for (int i = 0; i < Block::size; ++i) {
          float value = 0;
          decode_run<1>(block, i, &value);
          bits_[first + i] = to_bf16(value);
        }
      }
    });
    return reinterpret_cast<const Bf16*>(blocks_.data());
  }

 private:
  template <class Block>
  static Block random_block(uint64_t key) {
    std::array<uint8_t, sizeof(Block)> bytes{};
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = random_bits(key + 1, i);
    auto block = std::bit_cast<Block>(bytes);
    const int power = static_cast<int>(random_bits(0, key) % 2);
    if constexpr (Block::type == ElementType::mxfp4) {
      block.exponent = 127 + power;
    } else if constexpr (std::is_same_v<decltype(block.d), float>) {
      block.d = static_cast<float>(1 << power);
    } else {
      block.d = (15 + power) << 10;
    }
    if constexpr (Block::type == ElementType::q4_k) block.dmin = 0x4200;
    if constexpr (Block::type == ElementType::block_fp8) {
      for (uint8_t& code : block.codes) code = (code & 0x9f) | 0x20;
    }
    return block;
  }

  int stride_;
  std::vector<Bf16> bits_;
  std::vector<Words> blocks_;
};

struct Sizes {
  std::vector<int> groups;
  int in;
  int out;
  int rank;
  int blocks;
  std::optional<ElementType> format;  // of the experts' matrices
};

// Runs products on one architecture, and counts the values that are wrong.
class Trial {
 public:
  Trial(int sm, const Sizes& sizes) : sm_(sm), sizes_(sizes) {
    for (const int size : sizes.groups) {
      group_of_.insert(group_of_.end(), size, std::ssize(ends_));
      ends_.push_back(std::ssize(group_of_));
    }
    for (int slot = 0; slot < slots(); ++slot) {
      gather_.push_back(random_bits(0, slot) % tokens);
      gates_.push_back(slot % 2 == 0 ? 0.5F : 2);
    }
  }

  int64_t wrong = 0;
  std::set<size_t> tried;  // the alternatives of tile::Product

  void up(Activation activation) {
    const int width = (is_gated(activation) ? 2 : 1) * sizes_.out;
    Operands given(*this, width, true);
    Matrix bias(groups(), width);
    Matrix hidden(slots(), width);
    Matrix work(slots(), sizes_.out);
    run_rows(Up{{given.product(sizes_.out), activation, gates_.data(), hidden.data(), work.data()},
                bias.data()});
    for_each_element(width, [&](int slot, int column) {
      const float input = given.sum(slot, column) + bias(group_of_[slot], column);
      expect(hidden(slot, column), rounded(input));
      if (activation != Activation::relu) return;
      expect(work(slot, column), rounded(gates_[slot] * std::max(input, 0.0F)));
    });
  }

  // With `out` as the rank, this gives an adapter's narrow activations. Their padding must be zero.
  template <class Project>
  void project(int out, float scale) {
    Operands given(*this, out, Project::b_is_k_major);
    Matrix result(slots(), padded(out));
    Project product{given.product(out), result.data()};
    product.scale = scale;
    run_rows(product);
    for_each_element(padded(out), [&](int slot, int column) {
      expect(result(slot, column), column < out ? rounded(scale * given.sum(slot, column)) : 0);
    });
  }

  void down_backward() {
    Operands given(*this, sizes_.out, false);
    Matrix before(slots(), sizes_.out);
    Matrix hidden = before;
    Matrix work(slots(), sizes_.out);
    const int terms = count_of(sizes_.out, tile_columns);
    std::vector<float> d_gates(slots() * terms);
    run_rows(DownBackward{
        {given.product(sizes_.out), Activation::relu, gates_.data(), hidden.data(), work.data()},
        d_gates.data()});
    for_each_element(sizes_.out, [&](int slot, int column) {
      const float active = std::max(before(slot, column), 0.0F);
      const float d_work = given.sum(slot, column);
      expect(hidden(slot, column), active > 0 ? gates_[slot] * d_work : 0);
      expect(work(slot, column), gates_[slot] * active);
      d_gates[slot * terms + column / tile_columns] -= d_work * active;
    });
    for (const float left : d_gates) expect(left, 0);
  }

  // `Sum` is the gradient's type. One side is gathered.
  template <bool IsTransposed, class Sum>
  void gradient(int left_width, bool gathers_left) {
    Matrix left(gathers_left ? tokens : slots(), left_width);
    Matrix right(gathers_left ? slots() : tokens, sizes_.in);
    std::vector<Sum> grad(groups() * left_width * sizes_.in, 1);
    run(SumOverSlots<IsTransposed>{
        {ends_.data(), groups(), slots()},
        {left.data(), gathers_left ? gather_.data() : nullptr, left_width},
        {right.data(), gathers_left ? nullptr : gather_.data(), sizes_.in},
        {grad.data(), std::is_same_v<Sum, double>}});
    for_each_element(left_width, [&](int slot, int row) {
      Sum* own = &grad[group_of_[slot] * left_width * sizes_.in];
      for (int column = 0; column < sizes_.in; ++column) {
        own[IsTransposed ? column * left_width + row : row * sizes_.in + column] -=
            left(gathers_left ? gather_[slot] : slot, row) *
            right(gathers_left ? slot : gather_[slot], column);
      }
    });
    for (const Sum start : grad) expect(start, 1);
  }

  void odds() {
    constexpr int vocabulary = 301;
    Matrix x(tokens, sizes_.in);
    Matrix weights(vocabulary, sizes_.in, 1.0F / 64);
    Matrix odds(tokens, vocabulary);
    const std::vector<int32_t> targets(tokens, 5);
    const std::vector<float> target_logits(tokens, 0.25);
    std::vector<float> sums(2 * tokens);
    run(Odds{{{nullptr, 1, tokens}, x.data(), nullptr, weights.data(), sizes_.in, vocabulary},
             targets.data(),
             target_logits.data(),
             odds.data(),
             padded(vocabulary),
             sums.data()});
    for (int token = 0; token < tokens; ++token) {
      for (int column = 0; column < vocabulary; ++column) {
        float logit = 0;
        for (int k = 0; k < sizes_.in; ++k) logit += x(token, k) * weights(column, k);
        expect(odds(token, column), column == 5 ? 0 : rounded(std::exp(rounded(logit) - 0.25F)));
      }
    }
  }

 private:
  static constexpr int tokens = 77;

  // The operands of a RowProduct with gathered rows, and with any adapter.
  class Operands {
   public:
    Operands(const Trial& trial, int width, bool is_k_major)
        : trial_(trial),
          width_(width),
          is_k_major_(is_k_major),
          rows_(tokens, trial.sizes_.in),
          narrow_(trial.slots(), trial.sizes_.rank),
          weights_(new_weights(trial.sizes_.in)),
          thin_(new_weights(trial.sizes_.rank)) {}

    RowProduct product(int out) {
      return {{trial_.ends_.data(), trial_.groups(), trial_.slots()},
              rows_.data(),
              trial_.gather_.data(),
              trial_.sizes_.format ? weights_.quantise(*trial_.sizes_.format) : weights_.data(),
              trial_.sizes_.in,
              out,
              {narrow_.data(), thin_.data(), trial_.sizes_.rank}};
    }

    // An element of C, in bf16 as an epilogue gets it.
    [[nodiscard]] float sum(int slot, int column) const {
      const int group = trial_.group_of_[slot];
      const auto part = [&](const Matrix& a, int row, const Matrix& b, int depth) {
        float total = 0;
        for (int k = 0; k < depth; ++k) {
          total += a(row, k) *
                   (is_k_major_ ? b(group * width_ + column, k) : b(group * depth + k, column));
        }
        return total;
      };
      return rounded(part(rows_, trial_.gather_[slot], weights_, trial_.sizes_.in) +
                     part(narrow_, slot, thin_, trial_.sizes_.rank));
    }

   private:
    [[nodiscard]] Matrix new_weights(int depth) const {
      return {trial_.groups() * (is_k_major_ ? width_ : depth), is_k_major_ ? depth : width_};
    }

    const Trial& trial_;
    int width_;
    bool is_k_major_;
    Matrix rows_;
    Matrix narrow_;
    Matrix weights_;
    Matrix thin_;
  };

  [[nodiscard]] int slots() const { return std::ssize(group_of_); }
  [[nodiscard]] int groups() const { return std::ssize(ends_); }

  void run(const Product& product) {
    tried.insert(product.index());
    (sm_ == 90 ? cuda::launch_sm90 : cuda::launch_sm80)(product, sizes_.blocks, nullptr);
  }

  template <class Rows>
  void run_rows(const Rows& product) {
    sizes_.format ? run(Decoding<Rows>{product, *sizes_.format}) : run(product);
  }

  void for_each_element(int width, const std::function<void(int slot, int column)>& check) const {
    for (int slot = 0; slot < slots(); ++slot) {
      for (int column = 0; column < width; ++column) check(slot, column);
    }
  }

  void expect(double actual, double expected) { wrong += actual == expected ? 0 : 1; }

  int sm_;
  Sizes sizes_;
  std::vector<int32_t> ends_;
  std::vector<int32_t> group_of_;
  std::vector<int32_t> gather_;
  std::vector<float> gates_;
};

class Products : public Emulated, public testing::WithParamInterface<int> {};

constexpr size_t decoding_products = 4;

TEST_P(Products, EqualAPlainLoopBitForBit) {
  const Sizes cases[] = {
      {.groups = {129, 0, 1, 300}, .in = 328, .out = 136, .rank = 0, .blocks = 1},
      {.groups = {0, 1, 127, 128, 129, 0}, .in = 8, .out = 8, .rank = 3, .blocks = 3},
      {.groups = {5, 260}, .in = 72, .out = 264, .rank = 16, .blocks = 2},
      {.groups = {40, 9}, .in = 128, .out = 64, .rank = 261, .blocks = 1},
      {.groups = {33}, .in = 2048, .out = 768, .rank = 64, .blocks = 2}};
  for (const Sizes& sizes : cases) {
    ++settings().seed;
    settings().shared_start ^= 128;  // the alignment that the kernels ask for
    Trial trial(GetParam(), sizes);
    const auto check = [&](const char* product) {
      EXPECT_EQ(std::exchange(trial.wrong, 0), 0) << product << " with K = " << sizes.in;
    };
    const int rank = std::max(sizes.rank, 1);
    trial.up(Activation::swiglu);
    trial.up(Activation::relu);
    check("Up");
    trial.project<Down>(sizes.out, 1);
    trial.project<Down>(rank, 0.75);
    check("Down");
    trial.project<UpBackward>(sizes.out, 1);
    trial.project<UpBackward>(rank, 0.75);
    check("UpBackward");
    trial.down_backward();
    check("DownBackward");
    trial.gradient<false, float>(sizes.out, true);
    trial.gradient<false, double>(rank, false);
    check("WeightGradient");
    trial.gradient<true, float>(rank, false);
    trial.gradient<true, double>(rank, true);
    check("TransposedGradient");
    trial.odds();
    check("Odds");
    EXPECT_EQ(trial.tried.size() + decoding_products, std::variant_size_v<Product>);
  }
  EXPECT_GT(statistics().tensor_core_instructions, 0);
  EXPECT_EQ(statistics().bank_conflicts, 0);
}

TEST_P(Products, DecodeEachFormatAsTheyLoadIt) {
  using enum ElementType;
  const Sizes cases[] = {
      {.groups = {129, 0, 1}, .in = 96, .out = 288, .rank = 3, .blocks = 1, .format = q8_0},
      {.groups = {2, 9}, .in = 512, .out = 256, .rank = 8, .blocks = 2, .format = q4_k},
      {.groups = {5, 0, 7}, .in = 288, .out = 160, .rank = 72, .blocks = 1, .format = mxfp4},
      {.groups = {3, 4}, .in = 256, .out = 384, .rank = 0, .blocks = 2, .format = block_fp8},
      {.groups = {6, 1}, .in = 32, .out = 96, .rank = 16, .blocks = 1, .format = int4}};
  for (const Sizes& sizes : cases) {
    ++settings().seed;
    Trial trial(GetParam(), sizes);
    trial.up(Activation::swiglu);
    trial.up(Activation::relu);
    trial.project<Down>(sizes.out, 1);
    trial.project<UpBackward>(sizes.out, 1);
    trial.down_backward();
    EXPECT_EQ(trial.wrong, 0) << "with K = " << sizes.in;
    EXPECT_EQ(trial.tried.size(), decoding_products);
  }
  EXPECT_EQ(statistics().bank_conflicts, 0);
}

// So each of them is needed, and the emulator would notice if it were missing.
TEST_P(Products, GoWrongWithoutAnyOneOfTheirBarriersFencesAndWaits) {
  const auto outcome = [&](const std::string& omitted) -> std::string {
    for (uint64_t seed = 1; seed <= (omitted.empty() ? 1 : 10); ++seed) {
      settings() = {.seed = seed, .omitted = omitted};
      Trial trial(GetParam(), {.groups = {300, 130}, .in = 320, .out = 8, .rank = 8, .blocks = 1});
      std::string found = fault_of([&] {
        trial.project<Down>(264, 1);
        trial.gradient<false, float>(8, true);
      });
      if (!found.empty()) return found;
      if (trial.wrong > 0) return "wrong values";
    }
    return "";
  };
  ASSERT_EQ(outcome(""), "");
  std::set<std::string> instructions = statistics().instructions;
  // SM90's last __syncwarp only orders memory. Here the next wgmma makes the lanes meet as well.
  if (GetParam() == 90) instructions.erase(std::prev(instructions.lower_bound("bar.warp.sync;")));
  EXPECT_EQ(instructions.size(), GetParam() == 90 ? 10U : 6U);
  for (const std::string& instruction : instructions) {
    const std::string found = outcome(instruction);
    RecordProperty(instruction, found);
    EXPECT_NE(found, "") << instruction;
  }
}

INSTANTIATE_TEST_SUITE_P(Sm, Products, testing::Values(80, 90), testing::PrintToStringParamName());

}  // namespace
}  // namespace conclave::emulator

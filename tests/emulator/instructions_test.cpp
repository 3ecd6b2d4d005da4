// The emulated matrix instructions, against NVIDIA's definitions of them in CUTLASS: the traits
// that map threads and registers to elements, and the descriptors that it builds from a layout.

#include "core/kernels/warp/matrix_product.h"
#include "tests/emulator/fixture.h"
#include "tests/emulator/shared_memory.h"
#include "tests/emulator/tensor_cores.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is NVIDIA's
#define __cvta_generic_to_shared ::conclave::emulator::shared_address
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1

#include <cute/tensor.hpp>

namespace conclave::emulator {
namespace {

using Instructions = Emulated;
using Element = cutlass::bfloat16_t;
using cute::GMMA::Major;

// The element of C in row m and column n. CUTLASS numbers the elements of A, B and C column by
// column.
float plain_product(int m, int n, int rows, int columns) {
  float sum = 0;
  for (int k = 0; k < 16; ++k)
    sum += small_number(1, m + k * rows) * small_number(2, n + k * columns);
  return sum;
}

// The traits give, for each thread and bit of its registers, a bit of the four matrices.
template <class Operation>
void expect_ldmatrix_to_be(bool is_transposed) {
  using Traits = cute::Copy_Traits<Operation>;
  launch(1, warp_size, 1024, [&] {
    const int lane = thread_index();
    auto* row = reinterpret_cast<uint16_t*>(dynamic_shared_memory()) + lane * 3 % 32 * 8;
    for (int i = 0; i < 8; ++i) row[i] = typename Traits::SrcLayout{}(lane, 16 * i) / 16;
    const auto loaded = std::bit_cast<std::array<uint16_t, 8>>(load_matrices(row, is_transposed));
    for (int i = 0; i < 8; ++i)
      EXPECT_EQ(loaded[i], typename Traits::DstLayout{}(lane, 16 * i) / 16);
  });
}

TEST_F(Instructions, LdmatrixGivesEachLaneTheElementsOfItsTraits) {
  expect_ldmatrix_to_be<cute::SM75_U32x4_LDSM_N>(false);
  expect_ldmatrix_to_be<cute::SM75_U16x8_LDSM_T>(true);
}

TEST_F(Instructions, MmaMultipliesTheFragmentsOfOneWarpsProduct) {
  using namespace warp;
  launch(1, warp_size, 0, [] {
    const int lane = thread_index();
    const auto fragment = [&](uint64_t key) {
      Fragment own{};
      for (int row = 0; row < pack_size; ++row) {
        own.rows[row] = warp::to_bf16(make_pack([&](int k) {
          return small_number(key, (lane / 4 * 8 + row) * fragment_depth + lane % 4 * 8 + k);
        }));
      }
      return own;
    };
    Sums sums{};
    multiply_fragments(fragment(1), fragment(2), sums,
                       [](float& c0, float& c1, float& c2, float& c3, auto a0, auto a1, auto a2,
                          auto a3, auto b0, auto b1) {
                         std::array own{c0, c1, c2, c3};
                         multiply(own, {a0, a1, a2, a3}, {b0, b1});
                         std::tie(c0, c1, c2, c3) = std::tuple_cat(own);
                       });
    struct {
      static int index() { return thread_index(); }
    } lanes;
    for_each_sum(sums, lanes, [](int row, int first, const Pack& found) {
      for (int i = 0; i < pack_size; ++i) {
        float expected = 0;
        for (int k = 0; k < fragment_depth; ++k) {
          expected += small_number(1, row * fragment_depth + k) *
                      small_number(2, (first + i) * fragment_depth + k);
        }
        EXPECT_EQ(found[i], expected);
      }
    });
  });
}

TEST_F(Instructions, MmaTakesAndGivesTheFragmentsOfItsTraits) {
  using Traits = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  launch(1, warp_size, 0, [] {
    const int lane = thread_index();
    std::array<uint16_t, 8> a{};
    std::array<uint16_t, 4> b{};
    for (int i = 0; i < 8; ++i) a[i] = to_bf16(small_number(1, Traits::ALayout{}(lane, i)));
    for (int i = 0; i < 4; ++i) b[i] = to_bf16(small_number(2, Traits::BLayout{}(lane, i)));
    std::array sums{0.0F, 1.0F, 2.0F, 3.0F};
    multiply(sums, std::bit_cast<std::array<uint32_t, 4>>(a),
             std::bit_cast<std::array<uint32_t, 2>>(b));
    for (int i = 0; i < 4; ++i) {
      const int place = Traits::CLayout{}(lane, i);
      EXPECT_EQ(sums[i], i + plain_product(place % 16, place / 16, 16, 8));
    }
  });
}

// Fills one of four steps of K in a canonical layout, and returns CUTLASS's descriptor of it.
template <Major Order, int Extent>
Descriptor operand_in(char* memory, int step, uint64_t key) {
  using namespace cute;
  const auto whole = make_tensor(
      make_smem_ptr(reinterpret_cast<Element*>(memory)),
      tile_to_shape(GMMA::Layout_SW128_Atom<Element, Order>{}, Shape<Int<Extent>, _64>{}));
  auto part = local_tile(whole, Shape<Int<Extent>, _16>{}, make_coord(0, step));
  if (thread_index() == 0) {
    for (int i = 0; i < Extent * 16; ++i) part(i) = Element(small_number(key, i));
  }
  return {GMMA::make_gmma_desc<Order>(part), Order == Major::K};
}

template <Major A, Major B>
void expect_wgmma_to_be() {
  using Traits = cute::MMA_Traits<cute::SM90_64x256x16_F32BF16BF16_SS<A, B>>;
  for (int step = 0; step < 4; ++step) {
    launch(1, 128, 40 << 10, [&] {
      const Descriptor a = operand_in<A, 64>(dynamic_shared_memory(), step, 1);
      const Descriptor b = operand_in<B, 256>(dynamic_shared_memory() + (8 << 10), step, 2);
      sync_threads();
      std::array<float, 128> sums{};
      sums.fill(5);
      fence_wgmma();
      multiply_async(sums.data(), a, b, /*keeps_sums=*/step % 2 == 1);
      commit_wgmma();
      EXPECT_THAT(sums, testing::Each(5));
      wait_for_wgmma(0);
      for (int i = 0; i < 128; ++i) {
        const int place = typename Traits::CLayout{}(thread_index(), i);
        ASSERT_EQ(sums[i], step % 2 * 5 + plain_product(place % 64, place / 64, 64, 256));
      }
    });
  }
}

TEST_F(Instructions, WgmmaReadsWhatItsDescriptorsDescribe) {
  expect_wgmma_to_be<Major::K, Major::K>();
  expect_wgmma_to_be<Major::K, Major::MN>();
  expect_wgmma_to_be<Major::MN, Major::MN>();
}

}  // namespace
}  // namespace conclave::emulator

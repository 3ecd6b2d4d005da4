// Simulates cuBLAS and LibTorch's grouped GEMM. Both accumulate in fp32 and round once.

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include "tests/simulator/gpu/graph.h"
#include "tests/simulator/gpu/machine.h"
#include "tests/simulator/libraries/tensors.h"

using namespace conclave::simulator;

namespace {

using at::Tensor;

// On copies, because MKL's order of sums depends on where in a cache line an operand starts.
Tensor product(const Tensor& left, const Tensor& right) {
  const auto copied = [](const Tensor& x) { return x.to(at::kFloat, false, /*copy=*/true); };
  return copied(left).mm(copied(right));
}

// Whether one of the last two dimensions has a stride of 1, and the address and all other strides
// are multiples of 16 bytes.
bool is_aligned(const Tensor& x) {
  const int64_t other = x.stride(-1) == 1 ? x.stride(-2) : x.stride(-1);
  return (x.stride(-1) == 1 || x.stride(-2) == 1) && other * x.element_size() % 16 == 0 &&
         (x.dim() == 2 || x.stride(0) * x.element_size() % 16 == 0) &&
         reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0;
}

Tensor column_major(const void* data, cudaDataType_t type, int rows, int columns, int leading,
                    cublasOperation_t form) {
  if (form == CUBLAS_OP_T) std::swap(rows, columns);
  if (rows < 0 || columns < 0) violation("cuBLAS is given a negative size");
  if (leading < std::max(rows, 1))
    violation("cuBLAS is given a leading dimension below the row count");
  const Tensor stored = at::from_blob(
      const_cast<void*>(data), {rows, columns}, {1, leading},
      at::device(at::kPrivateUse1).dtype(type == CUDA_R_16BF ? at::kBFloat16 : at::kFloat));
  return form == CUBLAS_OP_T ? stored.t() : stored;
}

void check_grouped_operands(const Tensor& left, const Tensor& right, const Tensor& out,
                            const Tensor& ends) {
  if (sm_version() / 10 != 9 && sm_version() / 10 != 10)
    violation("the grouped product makes the host wait on this GPU");
  if (ends.numel() >= 1024) violation("the grouped product is given 1,024 groups or more");
  for (const Tensor& operand : {left, right, out}) {
    if (operand.is_cpu() || ends.is_cpu()) violation("the grouped product is given host memory");
    if (operand.scalar_type() != at::kBFloat16) violation("the grouped product takes only bf16");
    if (operand.numel() > INT32_MAX)
      violation("the grouped product is given 2^31 elements or more");
    if (!is_aligned(operand))
      violation("the grouped product is given rows that are not aligned to 16 bytes");
  }
}

// Multiplies [rows, in] by [E, in, out], or for a weight gradient [out, rows] by [rows, in]. `ends`
// splits the rows into groups. Result rows past the last group stay uninitialised.
Tensor grouped_product(const Tensor& left, const Tensor& right, const std::optional<Tensor>& ends,
                       const std::optional<Tensor>& /*bias*/,
                       std::optional<at::ScalarType> /*type*/) {
  static int calls = 0;
  TORCH_CHECK(
      !is_broken("grouped_product") && !(++calls > 14 && is_broken("grouped_product_later")),
      "simulated failure");
  const bool is_gradient = right.dim() == 2;
  check_grouped_operands(left, right, left, *ends);
  Tensor result = is_gradient ? left.new_empty({ends->numel(), left.size(0), right.size(1)})
                              : left.new_empty({left.size(0), right.size(2)});
  check_grouped_operands(left, right, result, *ends);
  launch([=, a = Operand(left, false), b = Operand(right, false), out = Operand(result, true),
          groups = Operand(*ends, false)] {
    for (const Operand& operand : {a, b, out, groups})
      operand.use("the grouped product", Count::product_bytes);
    for (int64_t group = 0, begin = 0; group < groups.values.numel(); ++group) {
      const int64_t end = groups.values.data_ptr<int32_t>()[group];
      if (end < begin || end > a.values.size(is_gradient ? 1 : 0))
        violation("the grouped product is given groups out of order or out of bounds");
      if (is_gradient && end == begin)
        violation("the grouped product is given an empty group in a weight gradient, and may hang");
      const Tensor rows = a.values.slice(is_gradient ? 1 : 0, begin, end);
      const Tensor other = is_gradient ? b.values.slice(0, begin, end) : b.values[group];
      (is_gradient ? out.values[group] : out.values.slice(0, begin, end))
          .copy_(product(rows, other));
      count(Count::product_flops, 2 * rows.numel() * other.size(1));
      begin = end;
    }
  });
  return result;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { library.impl("_grouped_mm", grouped_product); }

}  // namespace

// As in LibTorch, a thread creates its handle at its first GEMM, and each call resets the handle.
cublasHandle_t at::cuda::getCurrentCUDABlasHandle() {
  thread_local cublasContext handle{};
  if (!handle.stream) Graph::forbid("cuBLAS allocates its handle");
  handle = {conclave::simulator::Stream::current(), CUBLAS_DEFAULT_MATH};
  return &handle;
}

const char* cublasGetStatusString(cublasStatus_t /*status*/) { return "success"; }

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t math) {
  handle->math = math;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t form_a,
                            cublasOperation_t form_b, int m, int n, int k, const void* alpha,
                            const void* a, cudaDataType_t type_a, int lda, const void* b,
                            cudaDataType_t type_b, int ldb, const void* beta, void* c,
                            cudaDataType_t type_c, int ldc, cublasComputeType_t /*compute*/,
                            cublasGemmAlgo_t /*algorithm*/) {
  if (type_a != type_b || (type_c != type_a && type_c != CUDA_R_32F))
    violation("cuBLAS has no product of these types");
  if (type_c == CUDA_R_16BF && handle->math == CUBLAS_DEFAULT_MATH)
    violation("cuBLAS is left free to add partial sums in bf16");
  const float scale = *static_cast<const float*>(alpha);
  const float kept = *static_cast<const float*>(beta);
  const std::array operands{Operand(column_major(a, type_a, m, k, lda, form_a), false),
                            Operand(column_major(b, type_b, k, n, ldb, form_b), false),
                            Operand(column_major(c, type_c, m, n, ldc, CUBLAS_OP_N), true)};
  launch([=] {
    bool is_fast = true;
    for (const Operand& operand : operands) {
      operand.use("cuBLAS", Count::product_bytes);
      const Tensor& x = operand.values;
      is_fast =
          is_fast && is_aligned(x) && x.size(x.stride(0) == 1 ? 0 : 1) * x.element_size() % 16 == 0;
    }
    const Tensor sum = product(operands[0].values, operands[1].values).mul_(scale);
    operands[2].values.copy_(kept == 0 ? sum : sum.add_(operands[2].values, kept));
    count(Count::product_flops, int64_t{2} * m * n * k);
    count(Count::unaligned_flops, is_fast ? 0 : int64_t{2} * m * n * k);
  });
  return CUBLAS_STATUS_SUCCESS;
}

#pragma once

#include <memory>

namespace conclave::simulator {
class Graph;
}

namespace at::cuda::inline simulated {

class CUDAGraph {
 public:
  void capture_begin();
  void capture_end();
  void replay();

 private:
  std::shared_ptr<conclave::simulator::Graph> graph_;
};

}  // namespace at::cuda::inline simulated

#pragma once

#include <memory>

namespace conclave::simulator {
class Graph;
}

namespace at::cuda::inline simulated {

inline int graph_pool_handle() { return 0; }

class CUDAGraph {
 public:
  void capture_begin(int pool = 0);
  void capture_end();
  void replay();

 private:
  std::shared_ptr<conclave::simulator::Graph> graph_;
};

}  // namespace at::cuda::inline simulated

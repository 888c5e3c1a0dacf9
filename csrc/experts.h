#pragma once

#include <memory>
#include <vector>

#include "matrix.h"

namespace forerun {

// How a row's scores choose and weigh its experts. The backend contract defines each member.
struct Routing {
  int chosen;
  bool sigmoid, normalize;
  float scale;
  int groups, chosen_groups;
  std::vector<float> bias;
  std::vector<float> scales;  // for each expert, or none
  Glu glu;
};

// A mixture of gated MLPs. Rows are grouped by expert, so that a pass reads each expert once.
class Experts {
 public:
  Experts(std::shared_ptr<Cpu> cpu, Routing routing, std::shared_ptr<Matrix> gate_up,
          std::shared_ptr<Matrix> down);

  // Returns how many experts the rows chose between them. The caller holds `cpu->busy`.
  int run(const float* input, const float* scores, int rows, const float* residual,
          float* output) const;

 private:
  struct Pick {
    int expert;
    float weight;
    int place;  // among all picks, sorted by expert
  };

  void route(const float* scores, Pick* picks) const;
  void close_weak_groups(std::span<float> ranks) const;

  std::shared_ptr<Cpu> cpu_;
  Routing routing_;
  std::shared_ptr<Matrix> gate_up_, down_;
};

}  // namespace forerun

#pragma once

#include <array>
#include <cstdint>

#include "lockstep/kernels/array.h"

namespace lockstep::kernels {

enum class RnnCell { Tanh, Relu, Gru, Lstm };

/// One recurrent layer, in one or both directions.
struct RnnSpec {
  RnnCell cell = RnnCell::Lstm;
  DType dtype = DType::Float32;
  int64_t input_size = 0;
  int64_t hidden_size = 0;
  int64_t proj_size = 0;  ///< 0 for no projection.
  bool bias = true;
  bool bidirectional = false;

  int directions() const { return bidirectional ? 2 : 1; }
  int64_t gates() const { return cell == RnnCell::Lstm ? 4 : cell == RnnCell::Gru ? 3 : 1; }
  /// The width of one direction's output and of its state h.
  int64_t output_size() const { return proj_size > 0 ? proj_size : hidden_size; }
};

/// Where each row-major weight of a layer starts in its flat block, in elements; -1 for one that it lacks.
struct RnnLayout {
  struct Direction {
    int64_t weight_ih = -1, weight_hh = -1, bias_ih = -1, bias_hh = -1, weight_hr = -1;
  };

  std::array<Direction, 2> directions;
  int64_t size = 0;  ///< Of the whole block, padding included.
};

}  // namespace lockstep::kernels

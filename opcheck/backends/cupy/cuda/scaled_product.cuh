// out[row, column] = bias[column] + the sum over k of left[row, k] * right[column, k], where each
// operand is codes times the scales of their tiles.
#pragma once
#include "low_bit.cuh"

// Lines are rows on the left and columns on the right. Steps are strides, in items of memory.
template <class S, class T>
struct ScaledOperand {
  const S* codes;
  int64 lines, line_step, depth_step;
  const T* scales;
  int64 tile_lines, tile_depth, scale_line_step, scale_depth_step;

  // A line past the edge gets the last one's scales. Its sums are never stored.
  __device__ const T* scales_of(int64 line) const {
    return scales + smaller(line, lines - 1) / tile_lines * scale_line_step;
  }
};

template <class Left, class Right, class Out>
struct ScaledProduct {
  ScaledOperand<Left, Wide<Out>> left;
  ScaledOperand<Right, Wide<Out>> right;
  int64 depth;
  const Wide<Out>* bias;  // or null
  int64 bias_step;
  Out* out;  // dense, by rows

  __device__ Wide<Out> bias_of(int64 column) const {
    return bias && column < right.lines ? bias[column * bias_step] : 0;
  }
};

// The sums over the rows of a few fp32 matrices, in one launch and in a fixed order. Macros: COLUMNS, LANES, MATRICES.
//
// A block takes COLUMNS columns of one matrix, with LANES threads for each.

struct Matrix {
  const float* cells;
  float* sums;
  long long rows, columns;
};

struct Problem {
  Matrix matrices[MATRICES];
};

extern "C" __global__ void __launch_bounds__(COLUMNS * LANES) column_sums(const Problem problem) {
  constexpr int AHEAD = 16;
  __shared__ float of_lane[LANES][COLUMNS];
  Matrix matrix = problem.matrices[0];
  int block = blockIdx.x;
#pragma unroll
  for (int i = 1; i < MATRICES; ++i) {
    const int blocks = (matrix.columns + COLUMNS - 1) / COLUMNS;
    if (block < blocks) break;
    block -= blocks, matrix = problem.matrices[i];
  }
  const int lane = threadIdx.x / COLUMNS, own = threadIdx.x % COLUMNS, column = block * COLUMNS + own;
  const int rows = column < matrix.columns ? matrix.rows : 0;
  float sum = 0;
  for (int first = lane; first < rows; first += AHEAD * LANES) {
    float cells[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int row = first + i * LANES;
      cells[i] = row < rows ? matrix.cells[row * matrix.columns + column] : 0;
    }
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) sum += cells[i];
  }
  of_lane[lane][own] = sum;
  __syncthreads();
  if (lane > 0 || column >= matrix.columns) return;
#pragma unroll
  for (int other = 1; other < LANES; ++other) sum += of_lane[other][own];
  matrix.sums[column] = sum;
}

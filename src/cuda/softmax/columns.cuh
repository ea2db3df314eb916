#ifndef SRC_CUDA_SOFTMAX_COLUMNS_CUH_
#define SRC_CUDA_SOFTMAX_COLUMNS_CUH_

#include "src/cuda/device/math.cuh"
#include "src/cuda/softmax/params.h"

namespace kvfold::cuda {

// The query that a column of an item stands for.
struct ColumnOwner {
  int query;  // Within its sequence.
  int token;
  int query_head;
};

// A spare column repeats the last one.
// oracle[decode-head-groups]: triton_turboquant_decode.py:91-91
KVFOLD_DEVICE ColumnOwner OwnerOf(const AttendParams& params, const Columns& columns, int column) {
  const int index = columns.first + min(column, columns.count - 1);
  const int query = params.by_group_size.Divide(index);
  return {query, columns.first_token + query,
          (columns.kv_head - query) * params.group_size + index};
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_COLUMNS_CUH_

// Stands for a kernel of the caller's that lets the next one start early, and writes its inputs
// late.
#ifndef TESTS_BACKEND_LATE_WRITER_H_
#define TESTS_BACKEND_LATE_WRITER_H_

#include <cuda_runtime_api.h>

#include <cstddef>

namespace kvfold::test {

// Copies after about 100 microseconds.
cudaError_t LaunchLateCopy(void* to, const void* from, size_t bytes, cudaStream_t stream);

}  // namespace kvfold::test

#endif  // TESTS_BACKEND_LATE_WRITER_H_

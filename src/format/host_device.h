#ifndef SRC_FORMAT_HOST_DEVICE_H_
#define SRC_FORMAT_HOST_DEVICE_H_

#ifdef __CUDACC__
#define KVFOLD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define KVFOLD_HOST_DEVICE inline
#endif

#endif  // SRC_FORMAT_HOST_DEVICE_H_

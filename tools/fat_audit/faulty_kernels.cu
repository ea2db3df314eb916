// Real machine code for the audit's test: one sound kernel, and one for each fault. Never run.

extern "C" __global__ void SoundDecodeKernel(float* sum, unsigned operand) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4}, {%4}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(operand));
}

extern "C" __global__ void ScalarDecodeKernel(float* sum) { sum[0] = 2.0F; }

// The array is too large for the registers, so it goes on the stack.
extern "C" __global__ void StackPrefillKernel(float* values, int index) {
  float copy[512];
#pragma unroll 1
  for (int i = 0; i < 512; ++i) copy[i] = values[i];
  copy[threadIdx.x] = 0.0F;
  values[0] = copy[index];
}

extern "C" __global__ void SharedStoreKernel(float* values, int index) {
  __shared__ float tile[1024];
  tile[threadIdx.x] = values[threadIdx.x];
  __syncthreads();
  values[threadIdx.x] = tile[index];
}

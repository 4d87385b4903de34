// The CUDA C prelude: defines the names that the kernels share with OpenCL C. NVRTC has no headers.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
// Without the second launch bound, the compiler limits registers to reach full occupancy, and so waits for each load
// before it issues the next.
#define KERNEL_THAT_LOADS_AHEAD extern "C" __global__ __launch_bounds__(THREADS, 2) void
#define INLINE static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define ALIGNED(bytes) __align__(bytes)
#if __CUDA_ARCH__ >= 700
#define BY_VALUE const __grid_constant__
#else
#define BY_VALUE const
#endif

// Unroll large loops too, so that their arrays stay in registers.
#define UNROLL_LARGE UNROLL

#define THREAD ((int)threadIdx.x)
#define GROUP ((u64)blockIdx.x)
#define BARRIER() __syncthreads()
// The threads of a warp can exchange words by shuffles, without local memory.
#define WARP 32
#define FROM_NEIGHBOUR(word, distance) __shfl_xor_sync(0xffffffffu, word, distance)

#define as_float __uint_as_float
#define as_uint __float_as_uint
#define as_double(bits) __longlong_as_double((i64)(bits))
#define as_ulong(x) ((u64)__double_as_longlong(x))
#define mul_hi __umulhi

INLINE float from_f16(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

INLINE u16 to_f16(float x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

#if __CUDA_ARCH__ >= 800
#define HAS_TO_BF16
INLINE u16 to_bf16(float x) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#endif

#if __CUDA_ARCH__ >= 610
#define HAS_ADD_BYTES
INLINE int add_bytes(int sum, u32 a, u32 b) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}
#endif

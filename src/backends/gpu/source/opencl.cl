// The OpenCL C prelude: defines the names that the kernels share with CUDA C.

#pragma OPENCL FP_CONTRACT OFF
#if HAS_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef long i64;

#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#define KERNEL_THAT_LOADS_AHEAD KERNEL
#define INLINE static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define BY_VALUE const
#define ALIGNED(bytes) __attribute__((aligned(bytes)))

// Leave large loops to the compiler: when forced to unroll one between barriers, PoCL takes a quarter of an hour.
#define UNROLL_LARGE

#define THREAD ((int)get_local_id(0))
#define GROUP ((u64)get_group_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
// OpenCL 1.2 has no subgroups.
#define WARP 1

// These two conversions do not need `cl_khr_fp16`.
INLINE float from_f16(u16 bits) {
    return vload_half(0, (const half*)&bits);
}

INLINE u16 to_f16(float x) {
    u16 bits;
    vstore_half_rte(x, 0, (half*)&bits);
    return bits;
}

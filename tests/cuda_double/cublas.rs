//! Column-major products, with the checks of their arguments that cuBLAS documents.

use std::env;

use crate::{Object, driver, export};

const F32: u32 = 0;
const F64: u32 = 1;
const F16: u32 = 2;
const BF16: u32 = 14;

fn size(dtype: u32) -> usize {
    match dtype {
        F64 => 8,
        F32 => 4,
        F16 | BF16 => 2,
        _ => panic!("unknown data type"),
    }
}

/// Decodes one element. For `f16`, only zero and normal numbers are supported.
fn decode(dtype: u32, bytes: &[u8]) -> f64 {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let narrow = bits as u32;
    match dtype {
        F64 => f64::from_bits(bits),
        F32 => f32::from_bits(narrow).into(),
        BF16 => f32::from_bits(narrow << 16).into(),
        _ => {
            f64::from(f32::from_bits(narrow >> 15 << 31 | (narrow & 0x7fff) << 13)) * 2f64.powi(112)
        }
    }
}

/// The value must need no rounding.
fn encode(dtype: u32, x: f64) -> u64 {
    let rebiased = ((x / 2f64.powi(112)) as f32).to_bits();
    match dtype {
        F64 => x.to_bits(),
        F32 => (x as f32).to_bits().into(),
        BF16 => ((x as f32).to_bits() >> 16).into(),
        _ => (rebiased >> 31 << 15 | rebiased >> 13 & 0x7fff).into(),
    }
}

export! {
    fn cublasCreate_v2(handle: &mut usize) {
        *handle = driver().create(Object::Blas { stream: 0, math_mode: 0, has_workspace: false })
    }
    fn cublasDestroy_v2(handle: usize) { driver().destroy(handle) }
    fn cublasSetStream_v2(handle: usize, new: usize) {
        if let Object::Blas { stream, has_workspace, .. } = driver().get(handle) { (*stream, *has_workspace) = (new, false) }
    }
    fn cublasSetMathMode(handle: usize, new: u32) {
        if let Object::Blas { math_mode, .. } = driver().get(handle) { *math_mode = new }
    }
    fn cublasSetWorkspace_v2(handle: usize, _: usize, _: usize) {
        if let Object::Blas { has_workspace, .. } = driver().get(handle) { *has_workspace = true }
    }
    fn cublasGemmEx(
        handle: usize, transposes_a: u32, transposes_b: u32, m: u32, n: u32, k: u32, alpha: *const u8,
        a: usize, a_type: u32, lda: u32, b: usize, b_type: u32, ldb: u32,
        beta: *const u8, c: usize, c_type: u32, ldc: u32, compute: u32, algorithm: i32
    ) {
        // SAFETY: the scalars are the caller's.
        unsafe {
            cublasGemmStridedBatchedEx(
                handle, transposes_a, transposes_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0,
                beta, c, c_type, ldc, 0, 1, compute, algorithm,
            )
        }
    }
    fn cublasGemmStridedBatchedEx(
        handle: usize, transposes_a: u32, transposes_b: u32, m: u32, n: u32, k: u32, alpha: *const u8,
        a: usize, a_type: u32, lda: u32, a_stride: usize, b: usize, b_type: u32, ldb: u32, b_stride: usize,
        beta: *const u8, c: usize, c_type: u32, ldc: u32, c_stride: usize, batch: u32, compute: u32, _: i32
    ) {
        let mut driver = driver();
        let &mut Object::Blas { stream, math_mode: 16, has_workspace } = driver.get(handle) else { panic!("reduced precision is allowed") };
        assert!(has_workspace || !driver.captures.contains_key(&stream), "the graph would allocate");
        let scalar_type = if a_type == F64 { F64 } else { F32 };
        let forces_tf32 = a_type == F32 && env::var("NVIDIA_TF32_OVERRIDE").is_ok_and(|value| value != "0");
        let exact = if a_type == F64 { 70 } else if forces_tf32 { 69 } else { 68 };
        // These are `CUBLAS_COMPUTE_32F_FAST_16BF` and `_TF32`, which drop the low bits of each operand.
        let dropped = match compute { 75 if a_type == F32 => 45, 77 if a_type == F32 => 42, _ => 0 };
        assert!(dropped > 0 || compute == exact, "the wrong compute type");
        let factor = move |x: f64| f64::from_bits(x.to_bits() >> dropped << dropped);
        assert!(a_type == b_type && [a_type, scalar_type].contains(&c_type) && batch <= 65_535);
        assert!(lda >= [m, k][transposes_a as usize] && ldb >= [k, n][transposes_b as usize] && ldc >= m);
        // SAFETY: both point to a scalar of the compute type.
        let scalar = |at: *const u8| decode(scalar_type, unsafe { std::slice::from_raw_parts(at, size(scalar_type)) });
        let (alpha, beta) = (scalar(alpha), scalar(beta));
        if env::var_os("DOUBLE_SKIPS_PRODUCTS").is_some() { return 0 }

        driver.give(stream, move |driver| for (plane, i, j) in (0..batch).flat_map(|plane| (0..m).flat_map(move |i| (0..n).map(move |j| (plane, i, j)))) {
            let address = |start: usize, dtype, stride: usize, leading: u32, [row, column]: [u32; 2], transposes| {
                let within = if transposes == 1 { column + row * leading } else { row + column * leading };
                start + size(dtype) * (plane as usize * stride + within as usize)
            };
            let mut read = |address, dtype| decode(dtype, driver.memory(stream, address, size(dtype), false));
            let term = |l| {
                factor(read(address(a, a_type, a_stride, lda, [i, l], transposes_a), a_type))
                    * factor(read(address(b, b_type, b_stride, ldb, [l, j], transposes_b), b_type))
            };
            let (sum, to) = ((0..k).map(term).sum::<f64>(), address(c, c_type, c_stride, ldc, [i, j], 0));
            let value = alpha * sum + if beta == 0.0 { 0.0 } else { beta * read(to, c_type) };
            let bytes = encode(c_type, value).to_le_bytes();
            driver.memory(stream, to, size(c_type), true).copy_from_slice(&bytes[..size(c_type)]);
        })
    }
}

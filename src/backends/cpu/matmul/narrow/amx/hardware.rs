//! AMX's instructions. Stable Rust has no intrinsics for them, and the compiler never uses their registers.
#![allow(unsafe_code)]

use std::arch::asm;

use super::{ROW_BYTES, Registers};

/// This thread's AMX registers. They stay configured after a product, and the operating system saves them with the
/// thread.
#[derive(Default)]
pub struct Hardware;

/// The operand of `ldtilecfg`.
#[derive(Default, PartialEq)]
#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    start_row: u8,
    reserved: [u8; 14],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Hardware {
    /// Asks Linux to let this process use the registers. Without that, the first load raises a signal.
    pub fn request() -> bool {
        const ARCH_PRCTL: i64 = 158;
        const ARCH_REQ_XCOMP_PERM: u64 = 0x1023;
        const XFEATURE_XTILEDATA: u64 = 18;
        if !cfg!(target_os = "linux") {
            return false;
        }
        let status: i64;
        // SAFETY: this system call takes no pointer, and `syscall` overwrites only these registers.
        unsafe {
            asm!(
                "syscall",
                inout("rax") ARCH_PRCTL => status,
                in("rdi") ARCH_REQ_XCOMP_PERM,
                in("rsi") XFEATURE_XTILEDATA,
                out("rcx") _,
                out("r11") _,
                options(nostack),
            );
        }
        status == 0
    }
}

impl Registers for Hardware {
    #[inline(always)]
    unsafe fn configure(&mut self, rows: [u8; 8]) {
        let (mut wanted, mut current) =
            (Configuration { palette: 1, ..Default::default() }, Configuration::default());
        wanted.row_bytes[..8].fill(ROW_BYTES as u16);
        wanted.rows[..8].copy_from_slice(&rows);
        // Loading a configuration is slow. It is read back each time, since another library may have changed it.
        // SAFETY: both operands have 64 bytes, and the wanted one is valid for palette 1.
        unsafe {
            asm!("sttilecfg [{}]", in(reg) &raw mut current, options(nostack, preserves_flags));
            if current != wanted {
                asm!("ldtilecfg [{}]", in(reg) &raw const wanted, options(nostack, preserves_flags));
            }
        }
    }

    #[inline(always)]
    unsafe fn zero<const T: usize>(&mut self) {
        // SAFETY: the caller has configured the register.
        unsafe { asm!("tilezero tmm{}", const T, options(nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn load<const T: usize>(&mut self, from: *const u8, stride: isize) {
        // SAFETY: the caller vouches for the register and for its rows in memory.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {} * 1]", const T, in(reg) from, in(reg) stride, options(nostack, preserves_flags))
        }
    }

    #[inline(always)]
    unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: isize) {
        // SAFETY: as for `load`.
        unsafe {
            asm!("tilestored [{} + {} * 1], tmm{}", in(reg) to, in(reg) stride, const T, options(nostack, preserves_flags))
        }
    }

    #[inline(always)]
    unsafe fn add_product<const BYTES: bool, const C: usize, const A: usize, const B: usize>(
        &mut self,
    ) {
        // SAFETY: the caller has configured the registers to fit each other.
        unsafe {
            match BYTES {
                true => {
                    asm!("tdpbsud tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nostack, preserves_flags))
                }
                false => {
                    asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nostack, preserves_flags))
                }
            }
        }
    }
}

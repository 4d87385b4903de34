//! The reduction operators of all-reduce.
//!
//! Sums of `f32` and `f64` use MPI's built-in sum. MPI libraries differ in how their other operators treat NaN,
//! overflow and unsigned integers, so all other reductions are user-defined MPI operators.
#![allow(unsafe_code)]

use std::{
    cmp::Ordering,
    ffi::{c_int, c_void},
};

use bytemuck::Pod;
use mpi::{
    collective::{SystemOperation, UnsafeUserFunction, UnsafeUserOperation},
    ffi::MPI_Datatype,
    traits::*,
};

use super::{
    link::{Link, PIECE},
    message::Message,
};
use crate::{
    base::{Convert, DType, Element, Reducer, Result, Scalar, ensure, with_element},
    blob::{Blob, ViewMut},
};

pub struct Reduction {
    reducer: Reducer,
    ranks: usize,
    /// Receives the result for one piece of a message.
    scratch: Blob,
}

impl Reduction {
    pub fn new(reducer: Reducer, operands: &[ViewMut], ranks: usize) -> Result<Reduction> {
        use Reducer::*;
        ensure!(
            matches!(reducer, Sum | Mean | Max | Min),
            Argument,
            "the reducer is {reducer:?}, but must be Sum, Mean, Max or Min"
        );
        for dtype in operands.iter().map(ViewMut::dtype) {
            ensure!(
                reducer != Sum || dtype != DType::Bool,
                DType,
                "bools have no Sum: use `Max`, or `cast`"
            );
            if reducer == Mean {
                dtype.require_float("the operand of a Mean")?;
            }
        }
        let words = operands
            .iter()
            .map(ViewMut::len)
            .fold(0, usize::saturating_add)
            .min(PIECE / size_of::<u64>());
        Ok(Reduction {
            reducer,
            ranks,
            scratch: Blob::from_bytes([words].into(), DType::U64, |_| Ok(()))?,
        })
    }

    pub fn dtype_in_transit(&self, dtype: DType) -> DType {
        if self.adds() { dtype.compute() } else { dtype }
    }

    fn adds(&self) -> bool {
        matches!(self.reducer, Reducer::Sum | Reducer::Mean)
    }

    pub fn run(&mut self, link: &Link, message: &mut Message) -> Result<()> {
        let (dtype, bytes) = (message.whole().dtype(), message.bytes()?);
        let divisor = if self.reducer == Reducer::Mean { self.ranks } else { 1 };
        match dtype {
            DType::F32 if self.adds() => {
                self.by_pieces(link, bytes, SystemOperation::sum(), |x: f32| x / divisor as f32)
            }
            DType::F64 if self.adds() => {
                self.by_pieces(link, bytes, SystemOperation::sum(), |x: f64| x / divisor as f64)
            }
            _ => {
                let function: UnsafeUserFunction = with_element!(dtype, T => match self.reducer {
                    Reducer::Max => combine::<T, Greatest>,
                    Reducer::Min => combine::<T, Least>,
                    _ => combine::<T, WrappingSum>,
                });
                // SAFETY: the function commutes, and is applied only to elements of its own type.
                let operation = &unsafe { UnsafeUserOperation::commutative(function) };
                match dtype.size() {
                    1 => self.by_pieces(link, bytes, operation, |bits: u8| bits),
                    2 => self.by_pieces(link, bytes, operation, |bits: u16| bits),
                    4 => self.by_pieces(link, bytes, operation, |bits: u32| bits),
                    _ => self.by_pieces(link, bytes, operation, |bits: u64| bits),
                }
            }
        }
    }

    fn by_pieces<T: Pod + Equivalence>(
        &mut self,
        link: &Link,
        bytes: &mut [u8],
        operation: impl Operation + Copy,
        finish: impl Fn(T) -> T,
    ) -> Result<()> {
        let scratch: &mut [T] = bytemuck::cast_slice_mut(self.scratch.as_mut_slice::<u64>()?);
        for piece in bytes.chunks_mut(PIECE).map(bytemuck::cast_slice_mut::<u8, T>) {
            let results = &mut scratch[..piece.len()];
            link.communicator.all_reduce_into(&*piece, &mut *results, operation);
            piece.iter_mut().zip(results).for_each(|(element, result)| *element = finish(*result));
        }
        Ok(())
    }
}

trait Rule {
    fn apply<T: Element + PartialOrd>(x: T, y: T) -> T;
}

struct WrappingSum;
struct Greatest;
struct Least;

impl Rule for WrappingSum {
    fn apply<T: Element>(x: T, y: T) -> T {
        let [x, y] = [x, y].map(|it| u64::from_scalar(it.to_scalar()));
        T::from_scalar(Scalar::UInt(x.wrapping_add(y)))
    }
}

impl Rule for Greatest {
    fn apply<T: Element + PartialOrd>(x: T, y: T) -> T {
        extreme(Ordering::Greater, x, y)
    }
}

impl Rule for Least {
    fn apply<T: Element + PartialOrd>(x: T, y: T) -> T {
        extreme(Ordering::Less, x, y)
    }
}

/// Returns the maximum or the minimum. Ties between two zeros or two NaNs are broken by their bits, so that ranks get
/// the same result whatever order they combine values in.
fn extreme<T: Element + PartialOrd>(wanted: Ordering, x: T, y: T) -> T {
    let is_nan = |it: T| it.partial_cmp(&it).is_none();
    let by_value =
        x.partial_cmp(&y).map(|order| if wanted.is_gt() { order } else { order.reverse() });
    let order = by_value.unwrap_or_else(|| is_nan(x).cmp(&is_nan(y)));
    if order.then_with(|| bytemuck::bytes_of(&x).cmp(bytemuck::bytes_of(&y))).is_gt() {
        x
    } else {
        y
    }
}

/// # Safety
///
/// Both buffers must hold `len` valid `T`s and must not overlap, as is the case when MPI calls this function.
unsafe extern "C" fn combine<T: Element + PartialOrd, R: Rule>(
    others: *mut c_void,
    totals: *mut c_void,
    len: *mut c_int,
    _: *mut MPI_Datatype,
) {
    // SAFETY: the caller guarantees that the buffers are valid. MPI's own buffers need not be aligned.
    unsafe {
        for index in 0..*len as usize {
            let (other, total) = (others.cast::<T>().add(index), totals.cast::<T>().add(index));
            total.write_unaligned(R::apply(other.read_unaligned(), total.read_unaligned()));
        }
    }
}

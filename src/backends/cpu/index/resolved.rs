use std::ops::Deref;

use bytemuck::cast_slice;

use crate::{
    backends::cpu::Cpu,
    base::{Bounds, Result, Scalar},
    kernels::{Input, Targets},
    memory::HostBuffer,
};

/// Stands for an index that selects nothing.
pub const NO_ROW: usize = usize::MAX;

/// Indices or labels of any dtype and strides, as row numbers.
pub enum Resolved<'a> {
    /// They were that already.
    Given(&'a [usize]),
    Copied(HostBuffer, usize),
}

impl<'a> Resolved<'a> {
    /// Among `count` rows.
    pub fn rows(cpu: &Cpu, index: &'a Input, bounds: Bounds, count: usize) -> Result<Self> {
        if !index.is_plainly_below(count) {
            return Resolved::new(cpu, index, |value| bounds.resolve(value, count));
        }
        if let Some(wide) = index.as_slice::<i64>() {
            return match size_of::<usize>() {
                8 => Ok(Resolved::Given(cast_slice(wide))),
                _ => Resolved::new(cpu, index, |value| bounds.resolve(value, count)),
            };
        }
        let narrow = index.as_slice::<u32>().or_else(|| index.as_slice::<i32>().map(cast_slice));
        let mut buffer = cpu.buffer::<usize>(index.len())?;
        let rows = buffer.as_mut_slice::<usize>(index.len()).iter_mut();
        rows.zip(narrow.expect("no other dtype is plain"))
            .for_each(|(to, &from)| *to = from as usize);
        Ok(Resolved::Copied(buffer, index.len()))
    }

    pub fn classes(cpu: &Cpu, targets: &Targets) -> Result<Self> {
        Resolved::new(cpu, targets.labels(), |label| targets.class_of(label))
    }

    fn new(cpu: &Cpu, index: &Input, resolve: impl Fn(Scalar) -> Option<usize>) -> Result<Self> {
        let mut buffer = cpu.buffer::<usize>(index.len())?;
        let mut rows = buffer.as_mut_slice(index.len()).iter_mut();
        index.try_for_each(|value| {
            rows.next().into_iter().for_each(|row| *row = resolve(value).unwrap_or(NO_ROW));
            Ok(())
        })?;
        Ok(Resolved::Copied(buffer, index.len()))
    }
}

impl Deref for Resolved<'_> {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        match self {
            Resolved::Given(rows) => rows,
            Resolved::Copied(buffer, len) => buffer.as_slice(*len),
        }
    }
}

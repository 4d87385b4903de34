use std::ops::Deref;

use crate::{
    backends::cpu::Cpu,
    base::{Bounds, Result, Scalar},
    kernels::{Input, Targets},
    memory::HostBuffer,
};

/// Stands for an index that selects nothing.
pub const NO_ROW: usize = usize::MAX;

/// Indices or labels of any dtype and strides, as row numbers.
pub struct Resolved(HostBuffer, usize);

impl Resolved {
    /// Among `count` rows.
    pub fn rows(cpu: &Cpu, index: &Input, bounds: Bounds, count: usize) -> Result<Resolved> {
        Resolved::new(cpu, index, |value| bounds.resolve(value, count))
    }

    pub fn classes(cpu: &Cpu, targets: &Targets) -> Result<Resolved> {
        Resolved::new(cpu, targets.labels(), |label| targets.class_of(label))
    }

    fn new(
        cpu: &Cpu,
        index: &Input,
        resolve: impl Fn(Scalar) -> Option<usize>,
    ) -> Result<Resolved> {
        let mut buffer = cpu.buffer::<usize>(index.len())?;
        let mut rows = buffer.as_mut_slice(index.len()).iter_mut();
        index.try_for_each(|value| {
            rows.next().into_iter().for_each(|row| *row = resolve(value).unwrap_or(NO_ROW));
            Ok(())
        })?;
        Ok(Resolved(buffer, index.len()))
    }
}

impl Deref for Resolved {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        self.0.as_slice(self.1)
    }
}

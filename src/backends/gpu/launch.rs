//! Describes and runs one kernel launch: its operands, its axis sets and its named settings.
//!
//! Everything but the buffers is passed to the kernel as an array of 64-bit *words*.

use std::ptr;

use smallvec::SmallVec;

use super::{
    Gpu,
    axes::{Axes, Operand},
    catalogue::KernelSource,
    code::Code,
    driver::{Object, THREADS},
    refuse_after_fork,
    source::Signature,
};
use crate::{
    base::{DType, Result, ensure, error},
    memory::Memory,
};

/// Together with the buffer pointers, this many words fill the 1,024 bytes of arguments that every OpenCL device
/// accepts.
pub const MAX_WORDS: usize = 112;
pub const MAX_BUFFERS: usize = 16;
/// The limits on the number of members in a multi-tensor launch, and on the elements of each member. Within them, the
/// work-groups fit in one grid.
const MAX_MEMBERS: usize = 1024;
pub const MAX_MEMBER_LEN: usize = 1 << 30;
/// The dtype code of a `range` counter.
pub const COUNTER: u64 = 15;

/// When a setting gets its value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    /// At compile time, for both general and specialised kernels.
    Variant,
    /// At compile time for a specialised kernel. A general kernel reads the setting at run time.
    Constant,
    Value,
}

pub struct Launch<'a> {
    pub kernel: &'static KernelSource,
    /// The float type that `real` stands for in the kernel's source.
    pub real: DType,
    /// The named settings, which are the first words. Every launch of a kernel has the same names in the same order.
    pub settings: SmallVec<[(&'static str, Binding, u64); 40]>,
    pub code: Option<&'a Code>,
    operands: &'a [Operand<'a>],
    /// A bit mask of the operands that the kernel writes.
    writes: u64,
    sets: &'a [Axes],
    cost_of_each: usize,
}

/// One tensor of a multi-tensor launch. Its operands are vectors, and differ from the launch's operands only in their
/// buffers.
pub struct Member<'a> {
    pub operands: &'a [Operand<'a>],
    pub len: u32,
}

impl<'a> Launch<'a> {
    /// Starts a launch, which by default writes only the first operand.
    pub fn new(
        kernel: &'static KernelSource,
        operands: &'a [Operand<'a>],
        sets: &'a [Axes],
    ) -> Self {
        Launch {
            kernel,
            real: DType::F32,
            settings: SmallVec::new(),
            code: None,
            operands,
            writes: 1,
            sets,
            cost_of_each: 1,
        }
    }

    pub fn real(&mut self, dtype: DType) -> &mut Self {
        self.real = if dtype == DType::F64 { dtype } else { DType::F32 };
        self
    }

    pub fn writes(&mut self, operands: u64) -> &mut Self {
        self.writes = operands;
        self
    }

    /// Sets the multiply-adds per element of the axis sets. This cost decides how soon the launch gets a specialised
    /// kernel.
    pub fn cost_of_each(&mut self, cost: usize) -> &mut Self {
        self.cost_of_each = cost;
        self
    }

    /// Attaches a program. `unread` is a bit mask of the slots that the kernel fills itself, so the program does not
    /// load them.
    pub fn program(&mut self, code: &'a Code, unread: u64) -> &mut Self {
        self.code = Some(code);
        self.constant("STEPS", code.steps.len() as u64).constant("READS", code.reads & !unread)
    }

    /// Adds the settings of `source/quads.cl`.
    pub fn quads(&mut self) -> &mut Self {
        let columns = &self.sets[2].0[0];
        let is_vector = |(index, operand): &(usize, &Operand)| {
            let mut strides =
                self.sets[..2].iter().flat_map(|set| &set.0).map(|axis| axis.strides[*index]);
            let is_aligned =
                operand.offset.is_multiple_of(4) && strides.all(|stride| stride % 4 == 0);
            operand.buffer.is_some() && columns.strides[*index] == 1 && is_aligned
        };
        let vectors = self
            .operands
            .iter()
            .enumerate()
            .filter(is_vector)
            .map(|(index, _)| 1u64 << index)
            .sum::<u64>();
        let quads = self.sets[1].count() * columns.extent.div_ceil(4);
        self.constant("VECTORS", vectors).constant("IS_RAGGED", !columns.extent.is_multiple_of(4));
        self.count("COLUMNS", columns.extent).count("QUADS", quads)
    }

    pub fn variant(&mut self, name: &'static str, value: u64) -> &mut Self {
        self.settings.push((name, Binding::Variant, value));
        self
    }

    pub fn constant(&mut self, name: &'static str, value: impl Into<u64>) -> &mut Self {
        self.settings.push((name, Binding::Constant, value.into()));
        self
    }

    pub fn value(&mut self, name: &'static str, value: u64) -> &mut Self {
        self.settings.push((name, Binding::Value, value));
        self
    }

    pub fn count(&mut self, name: &'static str, count: usize) -> &mut Self {
        self.value(name, count as u64)
    }

    pub fn run_threads(&mut self, gpu: &Gpu, threads: usize) -> Result<()> {
        self.run(gpu, threads.div_ceil(THREADS))
    }

    pub fn run(&mut self, gpu: &Gpu, groups: usize) -> Result<()> {
        refuse_after_fork()?;
        gpu.require_dtypes(self.code, self.operands)?;
        let queue = &*gpu.queue;
        let too_many = |_| {
            error!(
                Unsupported,
                "the kernel needs {groups} work-groups, which is too many for one launch"
            )
        };
        let groups = i32::try_from(groups).map_err(too_many)?.cast_unsigned();

        let work = self.sets.iter().fold(1usize, |work, set| work.saturating_mul(set.count()));
        let work = work.max(groups as usize * THREADS);
        let mut words = self.words(work <= i32::MAX as usize);
        let spilled =
            (words.len() > MAX_WORDS).then(|| gpu.scratch(words.len(), DType::U64)).transpose()?;
        let (hardware, work) = (&queue.hardware, work.saturating_mul(self.cost_of_each));
        let module = hardware
            .retry_on_oom(|| hardware.modules.find(&hardware.driver, self, words.len(), work))?;

        let mut buffers = SmallVec::<[&Object; MAX_BUFFERS]>::new();
        for (index, operand) in self.operands.iter().enumerate() {
            buffers.push(self.memory_of(gpu, index, operand)?.unwrap_or_else(|| buffers[0]));
        }
        buffers.resize(module.signature.buffers, buffers[0]);
        if let Some(spilled) = &spilled {
            queue.upload(bytemuck::cast_slice(&words), spilled)?;
            buffers[module.signature.buffers - 1] = queue.read(spilled)?;
        }
        words.resize(module.signature.words, 0);
        hardware
            .retry_on_oom(|| queue.stream.launch(module.kernel.clone(), groups, &buffers, &words))
    }

    /// Runs a multi-tensor launch, with as many members in each launch as fit in a kernel's arguments. Only a
    /// specialised kernel can do that, so until it is compiled, each member runs separately through `alone`.
    pub fn run_members(
        &mut self,
        gpu: &Gpu,
        members: &[Member],
        alone: &dyn Fn(&Member) -> Result<()>,
    ) -> Result<()> {
        refuse_after_fork()?;
        let (hardware, own_words, count) =
            (&gpu.queue.hardware, self.words(true), self.operands.len());
        let address = |operand: &Operand| operand.buffer.map(ptr::from_ref);
        let varies = |&index: &usize| {
            members.iter().any(|it| address(&it.operands[index]) != address(&self.operands[index]))
        };
        let varying = Vec::from_iter((0..count).filter(varies));
        let room = (hardware.driver.properties().argument_bytes / 8)
            .saturating_sub(count + own_words.len());
        for members in members.chunks((room / (varying.len() + 1)).clamp(1, MAX_MEMBERS)) {
            let signature = Signature {
                is_specialised: true,
                has_words_in_memory: false,
                buffers: count,
                words: own_words.len() + members.len(),
                members: members.len(),
                varying: varying.iter().map(|index| 1 << index).sum(),
            };
            let work = members.iter().map(|it| it.len as usize).sum();
            let find =
                || hardware.modules.find_specialised(&hardware.driver, self, signature, work);
            let kernel = if members.len() > 1 { hardware.retry_on_oom(find)? } else { None };
            let Some(kernel) = kernel else {
                members.iter().try_for_each(alone)?;
                continue;
            };
            let (mut buffers, mut words, mut groups) = (Vec::new(), own_words.clone(), 0);
            let of_members =
                members.iter().flat_map(|it| varying.iter().map(|&at| (at, &it.operands[at])));
            for (index, operand) in members[0].operands.iter().enumerate().chain(of_members) {
                buffers.push(self.memory_of(gpu, index, operand)?.unwrap_or_else(|| buffers[0]));
            }
            for member in members {
                words.push(u64::from(member.len) << 32 | u64::from(groups));
                groups += member.len.div_ceil(4 * THREADS as u32);
            }
            hardware.retry_on_oom(|| {
                gpu.queue.stream.launch(kernel.clone(), groups, &buffers, &words)
            })?;
        }
        Ok(())
    }

    /// Returns the memory of the operand at `index`, after ordering this launch behind the buffer's earlier users. A
    /// counter has no memory.
    fn memory_of<'o>(
        &self,
        gpu: &Gpu,
        index: usize,
        operand: &Operand<'o>,
    ) -> Result<Option<&'o Object>> {
        let memory = |buffer| match self.writes >> index & 1 {
            1 => gpu.queue.write(buffer),
            _ => gpu.queue.read(buffer),
        };
        operand.buffer.map(memory).transpose()
    }

    pub fn operand_count(&self) -> usize {
        self.operands.len()
    }

    /// Adds the settings of `source/operands.cl`, and lays out all the words.
    fn words(&mut self, is_small: bool) -> SmallVec<[u64; MAX_WORDS]> {
        const OWN_SETTINGS: usize = 8;
        let mut words = SmallVec::from_elem(0, self.settings.len() + OWN_SETTINGS);
        let mut append = |more: &mut dyn Iterator<Item = u64>| {
            let start = words.len() as u64;
            words.extend(more);
            start
        };
        let offsets_at = append(&mut self.operands.iter().map(|operand| operand.offset as u64));
        let (mut sets_at, mut ranks, mut dtypes) = (0, 0, 0);
        for (index, set) in self.sets.iter().enumerate() {
            let mut axes = set.0.iter().rev().flat_map(|axis| {
                [axis.extent as u64]
                    .into_iter()
                    .chain(axis.strides.iter().map(|&stride| stride as u64))
            });
            sets_at |= append(&mut axes) << (16 * index);
            ranks |= (set.0.len() as u64) << (8 * index);
        }
        for (index, operand) in self.operands.iter().enumerate() {
            dtypes |= operand.buffer.map_or(COUNTER, |_| operand.dtype as u64) << (4 * index);
        }
        let scalars_at =
            append(&mut self.code.iter().flat_map(|code| code.scalars.iter().copied()));
        let steps_at = append(&mut self.code.iter().flat_map(|code| code.steps.iter().copied()));
        let own: [_; OWN_SETTINGS] = [
            ("OPERANDS", self.operands.len() as u64),
            ("DTYPES", dtypes),
            ("RANKS", ranks),
            ("IS_SMALL", is_small.into()),
            ("OFFSETS_AT", offsets_at),
            ("SETS_AT", sets_at),
            ("SCALARS_AT", scalars_at),
            ("STEPS_AT", steps_at),
        ];
        self.settings.extend(own.map(|(name, value)| (name, Binding::Constant, value)));
        words.iter_mut().zip(&self.settings).for_each(|(word, setting)| *word = setting.2);
        words
    }
}

impl Gpu {
    pub(super) fn require_dtypes(&self, code: Option<&Code>, operands: &[Operand]) -> Result<()> {
        let properties = self.queue.hardware.driver.properties();
        let uses_f64 = code.is_some_and(|code| code.uses_f64)
            || operands.iter().any(|it| it.dtype == DType::F64);
        ensure!(
            properties.has_f64 || !uses_f64,
            Unsupported,
            "{} has no f64: use f32, or another device",
            properties.name
        );
        Ok(())
    }
}

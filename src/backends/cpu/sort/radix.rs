//! A stable sort of keyed entries: each thread radix-sorts a run, then all merge them.

use std::mem;

use crate::{
    backends::cpu::Cpu,
    base::{DType, Element, Result, Scalar},
    memory::HostBuffer,
};

/// A key, and what moves with it.
pub type Entry = [u64; 2];

const DIGIT_BITS: u32 = 11;

/// Fewer entries are sorted by comparison, which needs no allocation up to here.
const FEW: usize = 200;

/// An integer that orders as `value` does. NaN is the greatest, and -0 equals 0.
#[inline(always)]
pub fn rank<T: Element>(value: T) -> u64 {
    match value.to_scalar() {
        Scalar::Bool(x) => x.into(),
        Scalar::UInt(x) => x,
        Scalar::Int(x) => x as u64 ^ 1 << 63,
        Scalar::Float(x) if T::DTYPE == DType::F64 => {
            let bits = if x.is_nan() { i64::MAX } else { (x + 0.0).to_bits() as i64 };
            (bits ^ (bits >> 63 | i64::MIN)) as u64
        }
        // In 32 bits, so that the radix sort has half the digits to go through.
        Scalar::Float(x) => {
            let bits = if x.is_nan() { i32::MAX } else { (x as f32 + 0.0).to_bits() as i32 };
            ((bits ^ (bits >> 31 | i32::MIN)) as u32).into()
        }
    }
}

/// Entries, and as much room again to sort them in.
pub struct Entries {
    current: HostBuffer,
    spare: HostBuffer,
    len: usize,
}

impl Entries {
    pub fn new(cpu: &Cpu, len: usize) -> Result<Entries> {
        Ok(Entries { current: cpu.buffer::<Entry>(len)?, spare: cpu.buffer::<Entry>(len)?, len })
    }

    pub fn as_mut_slice(&mut self) -> &mut [Entry] {
        self.current.as_mut_slice(self.len)
    }

    pub fn sort(&mut self, cpu: &Cpu) -> &[Entry] {
        let (len, cost) = (self.len, self.len.saturating_mul(8));
        let threads = cpu.threads_for(cost);
        let mut run = len.div_ceil(threads).max(1);
        let (entries, spare) = (self.current.as_mut_slice(len), self.spare.as_mut_slice(len));
        let runs = entries.chunks_mut(run).zip(spare.chunks_mut(run));
        cpu.for_each_item(runs, cost, |_, (entries, spare)| sort_run(entries, spare));

        let piece = run;
        while run < len {
            let (from, to) = (self.current.as_slice::<Entry>(len), self.spare.as_mut_slice(len));
            cpu.for_each_item(to.chunks_mut(piece), cost, |index, to| {
                let pair = from.chunks(2 * run).nth(index * piece / (2 * run)).unwrap_or_default();
                let (early, late) = pair.split_at(run.min(pair.len()));
                merge_from(early, late, index * piece % (2 * run), to);
            });
            mem::swap(&mut self.current, &mut self.spare);
            run *= 2;
        }
        self.current.as_slice(len)
    }
}

fn sort_run<'a>(mut entries: &'a mut [Entry], mut spare: &'a mut [Entry]) {
    if entries.len() <= FEW {
        return entries.sort_by_key(|entry| entry[0]);
    }
    let (least, most) = entries
        .iter()
        .fold((u64::MAX, 0), |(least, most), &[key, _]| (key.min(least), key.max(most)));
    let passes = (u64::BITS - (most - least).leading_zeros()).div_ceil(DIGIT_BITS);
    for pass in 0..passes {
        let digit = |entry: &Entry| {
            ((entry[0] - least) >> (pass * DIGIT_BITS)) as usize % (1 << DIGIT_BITS)
        };
        let mut next = [0usize; 1 << DIGIT_BITS];
        entries.iter().for_each(|entry| next[digit(entry)] += 1);
        next.iter_mut().fold(0, |start, count| start + mem::replace(count, start));
        for entry in &*entries {
            let position = &mut next[digit(entry)];
            spare[*position] = *entry;
            *position += 1;
        }
        mem::swap(&mut entries, &mut spare);
    }
    if passes % 2 == 1 {
        spare.copy_from_slice(entries);
    }
}

/// Fills `to` with the merge of two sorted runs, from its entry number `skipped` on.
fn merge_from(early: &[Entry], late: &[Entry], skipped: usize, to: &mut [Entry]) {
    let (mut low, mut high) = (skipped.saturating_sub(late.len()), skipped.min(early.len()));
    while low < high {
        let taken = low.midpoint(high);
        if early[taken][0] <= late[skipped - taken - 1][0] { low = taken + 1 } else { high = taken }
    }
    let (mut i, mut j) = (low, skipped - low);
    for to in to {
        let takes_early = j == late.len() || i < early.len() && early[i][0] <= late[j][0];
        *to = if takes_early { early[i] } else { late[j] };
        (i, j) = (i + usize::from(takes_early), j + usize::from(!takes_early));
    }
}

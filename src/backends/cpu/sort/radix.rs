//! A stable sort of keyed entries: each thread radix-sorts a run, then all merge them.

use std::mem;

use bytemuck::Pod;

use crate::{backends::cpu::Cpu, base::Result, memory::HostBuffer};

/// A key, and what moves with it.
pub type Entry = [u64; 2];

const MAX_DIGIT_BITS: u32 = 11;

/// Fewer entries are merged, which needs no counts.
const FEW: usize = 64;

pub trait Keyed: Pod + Send + Sync {
    fn key(self) -> u64;
}

impl Keyed for Entry {
    #[inline(always)]
    fn key(self) -> u64 {
        self[0]
    }
}

impl Keyed for u32 {
    #[inline(always)]
    fn key(self) -> u64 {
        self.into()
    }
}

impl Keyed for u64 {
    #[inline(always)]
    fn key(self) -> u64 {
        self
    }
}

/// Entries, and as much room again to sort them in.
pub struct Entries {
    buffer: HostBuffer,
    len: usize,
}

impl Entries {
    pub fn new(cpu: &Cpu, len: usize) -> Result<Entries> {
        Ok(Entries { buffer: cpu.buffer::<[Entry; 2]>(len)?, len })
    }

    pub fn as_mut_slice(&mut self) -> &mut [Entry] {
        self.buffer.as_mut_slice(self.len)
    }

    pub fn sort(&mut self, cpu: &Cpu) -> &[Entry] {
        let (entries, spare) = self.buffer.as_mut_slice(2 * self.len).split_at_mut(self.len);
        sort(Some(cpu), entries, spare, 0);
        entries
    }
}

/// With a `cpu`, it uses threads. So many low bits of the keys ascend already, and need no pass.
pub fn sort<E: Keyed>(cpu: Option<&Cpu>, entries: &mut [E], spare: &mut [E], sorted_bits: u32) {
    let (len, cost) = (entries.len(), entries.len().saturating_mul(8));
    let Some(cpu) = cpu.filter(|cpu| cpu.threads_for(cost) > 1) else {
        return sort_run(entries, spare, sorted_bits, false);
    };
    let piece = len.div_ceil(cpu.threads_for(cost));
    // Each round of merging changes sides, and the last must end in `entries`.
    let starts_in_spare = len.div_ceil(piece).next_power_of_two().ilog2() % 2 == 1;
    let runs = entries.chunks_mut(piece).zip(spare.chunks_mut(piece));
    cpu.for_each_item(runs, cost, |_, (run, spare)| {
        sort_run(run, spare, sorted_bits, starts_in_spare)
    });

    let (mut from, mut to) = if starts_in_spare { (spare, entries) } else { (entries, spare) };
    let mut run = piece;
    while run < len {
        cpu.for_each_item(to.chunks_mut(piece), cost, |index, to| {
            let pair = from.chunks(2 * run).nth(index * piece / (2 * run)).unwrap_or_default();
            let (early, late) = pair.split_at(run.min(pair.len()));
            merge_from(early, late, index * piece % (2 * run), to);
        });
        mem::swap(&mut from, &mut to);
        run *= 2;
    }
}

fn sort_run<'a, E: Keyed>(
    mut from: &'a mut [E],
    mut to: &'a mut [E],
    sorted_bits: u32,
    ends_in_spare: bool,
) {
    let (len, key) = (from.len(), |entry: &E| entry.key() >> sorted_bits);
    let mut is_in_spare = false;
    if len <= FEW {
        for run in (0..).map(|doublings| 1 << doublings).take_while(|&run| run < len) {
            for (pair, to) in from.chunks(2 * run).zip(to.chunks_mut(2 * run)) {
                let (early, late) = pair.split_at(run.min(pair.len()));
                merge_from(early, late, 0, to);
            }
            mem::swap(&mut from, &mut to);
            is_in_spare ^= true;
        }
    } else {
        let (least, most) = from
            .iter()
            .map(key)
            .fold((u64::MAX, 0), |(least, most), key| (key.min(least), key.max(most)));
        let bits = u64::BITS - (most - least).leading_zeros();
        let passes = bits.div_ceil(len.ilog2().min(MAX_DIGIT_BITS));
        let (width, mut counts) = (bits.div_ceil(passes.max(1)), [0; 1 << MAX_DIGIT_BITS]);
        for pass in 0..passes {
            let next = &mut counts[..1 << width];
            let digit =
                |entry: &E| ((key(entry) - least) >> (pass * width)) as usize & ((1 << width) - 1);
            next.fill(0);
            from.iter().for_each(|entry| next[digit(entry)] += 1);
            next.iter_mut().fold(0, |start, count| start + mem::replace(count, start));
            for entry in &*from {
                let position: &mut usize = &mut next[digit(entry)];
                to[*position] = *entry;
                *position += 1;
            }
            mem::swap(&mut from, &mut to);
            is_in_spare ^= true;
        }
    }
    if is_in_spare != ends_in_spare {
        to.copy_from_slice(from);
    }
}

/// Fills `to` with the merge of two sorted runs, from its entry number `skipped` on.
fn merge_from<E: Keyed>(early: &[E], late: &[E], skipped: usize, to: &mut [E]) {
    let (mut low, mut high) = (skipped.saturating_sub(late.len()), skipped.min(early.len()));
    while low < high {
        let taken = low.midpoint(high);
        if early[taken].key() <= late[skipped - taken - 1].key() {
            low = taken + 1
        } else {
            high = taken
        }
    }
    let (mut i, mut j, mut to) = (low, skipped - low, to.iter_mut());
    while let (Some(&a), Some(&b)) = (early.get(i), late.get(j))
        && let Some(to) = to.next()
    {
        let takes_early = a.key() <= b.key();
        *to = std::hint::select_unpredictable(takes_early, a, b);
        (i, j) = (i + usize::from(takes_early), j + usize::from(!takes_early));
    }
    to.zip(early[i..].iter().chain(&late[j..])).for_each(|(to, &from)| *to = from);
}

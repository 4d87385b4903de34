//! A stable parallel sort of keyed entries: each thread radix-sorts one run, and then all threads merge the runs.
//!
//! The radix sort starts with the most significant digit. A run thus soon splits into parts that fit the caches, and
//! then into parts so short that their remaining digits need no pass.

use std::{hint::select_unpredictable, mem};

use bytemuck::Pod;

use crate::{
    backends::cpu::{Cpu, simd::Integer},
    base::Result,
    memory::{HostBuffer, List},
};

/// A key and its payload.
pub type Entry = [u64; 2];

const MAX_DIGIT_BITS: u32 = 11;

/// Parts of up to this many entries are left to an insertion sort.
const FEW: usize = 16;

pub trait Keyed: Pod + Send + Sync {
    fn key(self) -> u64;
}

impl Keyed for Entry {
    #[inline(always)]
    fn key(self) -> u64 {
        self[0]
    }
}

impl<K: Integer> Keyed for K {
    #[inline(always)]
    fn key(self) -> u64 {
        self.bits()
    }
}

/// A buffer of entries, with as much spare room again for sorting them.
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

/// Sorts `entries`, on several threads if `cpu` is given. The entries must already be ordered by the low `sorted_bits`
/// bits of their keys, which therefore need no pass.
pub fn sort<E: Keyed>(cpu: Option<&Cpu>, entries: &mut [E], spare: &mut [E], sorted_bits: u32) {
    let (len, cost) = (entries.len(), entries.len().saturating_mul(8));
    let Some(cpu) = cpu.filter(|cpu| cpu.threads_for(cost) > 1) else {
        return sort_run(entries, spare, sorted_bits, false);
    };
    let piece = len.div_ceil(cpu.threads_for(cost));
    // Each round of merging moves the data to the other buffer, and the last round must end in `entries`.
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

fn sort_run<E: Keyed>(entries: &mut [E], spare: &mut [E], sorted_bits: u32, ends_in_spare: bool) {
    let key = |entry: &E| entry.key() >> sorted_bits;
    let (mut unsorted, mut ends, mut has_few) =
        (List::new(), List::<usize>::new(), entries.len() <= FEW);
    unsorted.extend((!has_few).then_some(0..entries.len()));
    while let Some(part) = unsorted.pop() {
        let (from, to) = (&mut entries[part.clone()], &mut spare[..part.len()]);
        let (least, most) = from
            .iter()
            .map(key)
            .fold((u64::MAX, 0), |(least, most), key| (key.min(least), key.max(most)));
        let Some(bits) = (most - least).checked_ilog2().map(|top| top + 1) else { continue };
        let shift = bits.saturating_sub((from.len().ilog2() + 1).min(MAX_DIGIT_BITS));
        let digit = |entry: &E| ((key(entry) - least) >> shift) as usize;
        ends.clear();
        ends.resize(((most - least) >> shift) as usize + 1, 0);
        let ends = &mut ends[..];
        from.iter().for_each(|entry| ends[digit(entry)] += 1);
        let mut start = 0;
        for end in ends.iter_mut() {
            let count = mem::replace(end, start);
            if count > FEW && shift > 0 {
                unsorted.push(part.start + start..part.start + start + count);
            }
            start += count;
        }
        for entry in &*from {
            let end = &mut ends[digit(entry)];
            to[*end] = *entry;
            *end += 1;
        }
        from.copy_from_slice(to);
        has_few |= shift > 0;
    }
    if has_few {
        insert_each(entries);
    }
    if ends_in_spare {
        spare.copy_from_slice(entries);
    }
}

/// An insertion sort. Most entries are already in place or one position away, and those cases are handled without a
/// branch.
fn insert_each<E: Keyed>(entries: &mut [E]) {
    let Some(&(mut greatest)) = entries.first() else { return };
    for mut at in 1..entries.len() {
        let (entry, next) = (entries[at], at);
        let is_less = entry.key() < greatest.key();
        let lesser = select_unpredictable(is_less, entry, greatest);
        greatest = select_unpredictable(is_less, greatest, entry);
        at -= 1;
        while at > 0 && lesser.key() < entries[at - 1].key() {
            entries[at] = entries[at - 1];
            at -= 1;
        }
        (entries[at], entries[next]) = (lesser, greatest);
    }
}

/// Fills `to` with part of the merge of two sorted runs, starting at entry `skipped` of the merged sequence.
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
        *to = select_unpredictable(takes_early, a, b);
        (i, j) = (i + usize::from(takes_early), j + usize::from(!takes_early));
    }
    to.zip(early[i..].iter().chain(&late[j..])).for_each(|(to, &from)| *to = from);
}

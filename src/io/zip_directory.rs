//! Checks the size of a zip archive's central directory before the `zip` crate parses it, because that crate has no
//! limits.
//!
//! The layouts are those of PKWARE's APPNOTE, sections 4.3.12 to 4.3.16.

use std::{
    fs::File,
    io::{BufReader, Seek, SeekFrom},
};

use super::{
    limits::{Allowance, MAX_ENTRIES, require_entries},
    reading::Reader,
};
use crate::base::{Error, Result, ensure, error, file::unreadable};

/// The length of the fixed part of a member's entry in the directory.
pub const ENTRY_LEN: usize = 46;
const END_LEN: usize = 22;
const ZIP64_END_LEN: usize = 56;
const LOCATOR_LEN: usize = 20;

/// The maximum number of extra fields in all members together. Archivers write up to three per member.
const MAX_EXTRA_FIELDS: u64 = 4 * MAX_ENTRIES;
/// Estimates of the memory that the crate takes for a member and for an extra field.
const MEMBER_BYTES: u64 = 128;
const EXTRA_FIELD_BYTES: u64 = 64;

struct Directory {
    members: u64,
    start: u64,
    len: u64,
}

/// Counts each member towards the allowance.
pub fn measure(file: &File, len: u64, allowance: &mut Allowance) -> Result<()> {
    let Directory { members, start, len } = locate(file, len)?;
    require_entries(members, "members")?;
    allowance.header(len)?;
    let (mut reader, mut rest, mut fields) = (reader_at(file, start, len)?, Vec::new(), 0);
    for _ in 0..members {
        let entry: [u8; ENTRY_LEN] = reader.array()?;
        if !entry.starts_with(b"PK\x01\x02") {
            return Err(damaged("its directory has fewer members than it claims"));
        }
        let [name, extra, comment] = [28, 30, 32].map(|at| number(&entry, at, 2) as usize);
        rest.resize(name + extra + comment, 0);
        reader.fill(&mut rest)?;
        let own_fields = count_fields(&rest[name..][..extra]);
        fields += own_fields;
        ensure!(
            fields <= MAX_EXTRA_FIELDS,
            Format,
            "its members have more extra fields than the limit of {MAX_EXTRA_FIELDS}"
        );
        allowance.tensor(rest.len())?;
        allowance.memory(MEMBER_BYTES + own_fields * EXTRA_FIELD_BYTES)?;
    }
    Ok(())
}

/// Finds the directory through the last end record. Like Python, it assumes that the directory ends where that record
/// starts.
fn locate(file: &File, len: u64) -> Result<Directory> {
    let tail_len = len.min((ZIP64_END_LEN + LOCATOR_LEN + END_LEN + u16::MAX as usize) as u64);
    let tail = reader_at(file, len - tail_len, tail_len)?.header(tail_len, u64::MAX)?;
    let found = tail.windows(END_LEN).rposition(|record| record.starts_with(b"PK\x05\x06"));
    let (mut before, end) = tail.split_at(found.ok_or_else(|| damaged("it has no end record"))?);
    let (mut members, mut bytes) = (number(end, 10, 2), number(end, 12, 4));
    let mut is_consistent = number(end, 4, 4) == 0
        && number(end, 8, 2) == members
        && number(end, 20, 2) <= (end.len() - END_LEN) as u64;

    if let Some((rest, zip64)) = before.split_last_chunk::<{ ZIP64_END_LEN + LOCATOR_LEN }>()
        && zip64[ZIP64_END_LEN..].starts_with(b"PK\x06\x07")
    {
        // Each field of the ordinary end record must be all ones, or equal the zip64 field.
        let (all_members, all_bytes) = (number(zip64, 32, 8), number(zip64, 40, 8));
        is_consistent &= zip64.starts_with(b"PK\x06\x06")
            && number(zip64, 16, 8) == 0
            && number(zip64, 24, 8) == all_members
            && [all_members, u16::MAX.into()].contains(&members)
            && [all_bytes, u32::MAX.into()].contains(&bytes);
        (before, members, bytes) = (rest, all_members, all_bytes);
    }
    let start = (len - tail_len + before.len() as u64).checked_sub(bytes).filter(|_| is_consistent);
    let start = start.ok_or_else(|| damaged("its end record is inconsistent"))?;
    Ok(Directory { members, start, len: bytes })
}

/// Each extra field has two bytes of type, two of length, and its data.
fn count_fields(mut extra: &[u8]) -> u64 {
    let mut count = 0;
    while extra.len() >= 4 {
        extra = extra.get(4 + number(extra, 2, 2) as usize..).unwrap_or_default();
        count += 1;
    }
    count
}

fn reader_at(mut file: &File, start: u64, len: u64) -> Result<Reader<BufReader<&File>>> {
    file.seek(SeekFrom::Start(start)).map_err(unreadable)?;
    Ok(Reader::new(BufReader::new(file), len))
}

/// The little-endian integer of `len` bytes at `start`.
fn number(record: &[u8], start: usize, len: usize) -> u64 {
    record[start..][..len].iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Format, "it is cut short, or is not a zip archive: {cause}")
}

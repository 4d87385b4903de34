//! Before any data moves, the ranks check that they are all making the same call, and that each has prepared it
//! successfully.
//!
//! The check is one small all-reduce of a hash of the call. The ranks exchange text descriptions only if it reveals a
//! mismatch or a failure.

use mpi::{collective::SystemOperation, traits::*};

use super::link::{Link, require_running};
use crate::{
    base::{Error, ErrorKind, Result, error},
    blob::View,
};

/// The size in bytes of the text that each rank sends to describe its call or its error.
const STATEMENT: usize = 400;
const LEAVING: &str = "leaving";

/// A text description of the call that a rank is making.
pub struct Request {
    call: String,
    dtypes: Vec<String>,
    shapes: Vec<String>,
}

impl Request {
    pub fn new<'a>(call: String, operands: impl IntoIterator<Item = View<'a>>) -> Request {
        let words = |view: View| (view.dtype().to_string(), view.shape().to_string());
        let (dtypes, shapes): (Vec<_>, Vec<_>) = operands.into_iter().map(words).unzip();
        let call =
            if shapes.len() == 1 { call } else { format!("{call} of {} operands", shapes.len()) };
        Request { call, dtypes, shapes }
    }

    /// Returns `prepared` if all ranks have the same request and all have prepared it. Otherwise every rank gets an
    /// error.
    pub fn settle<T>(&self, link: &Link, prepared: Result<T>) -> Result<T> {
        require_running()?;
        if let Some(rank) = link.leaver.get() {
            return Err(has_left(rank));
        }
        let failure = prepared.as_ref().err();
        let words = [&self.call].into_iter().chain(&self.dtypes).chain(&self.shapes);
        let (digest, kind) = (digest(words), failure.map_or(-1, position_of_kind));
        let [highest, lowest, kind] = greatest(link, [digest, !digest, kind]);
        if highest != !lowest {
            return Err(self.difference(link));
        }
        let Ok(kind) = usize::try_from(kind) else { return prepared };
        let failures = statements(link, &failure.map_or(String::new(), Error::to_string));
        let rank = failures.iter().position(|failure| !failure.is_empty()).unwrap_or(0);
        prepared.and(Err(Error::new(
            KINDS[kind],
            format_args!("rank {rank} has failed: {}", failures[rank]),
        )))
    }

    /// Builds an error for the first mismatch between the ranks. Every rank finds the same mismatch.
    fn difference(&self, link: &Link) -> Error {
        let calls = statements(link, &self.call);
        if let Some(rank) = calls.iter().position(|call| call == LEAVING) {
            link.leaver.set(Some(rank));
            return has_left(rank);
        }
        let differ = |kind, what: String, words: Vec<String>| {
            let rank = words.iter().position(|word| *word != words[0])?;
            Some(Error::new(
                kind,
                format_args!(
                    "{what} is {} on rank 0, but {} on rank {rank}",
                    words[0], words[rank]
                ),
            ))
        };
        let in_operand = |index: usize| {
            let name = if self.shapes.len() == 1 {
                "the operand".into()
            } else {
                format!("operand {index}")
            };
            differ(ErrorKind::DType, name.clone(), statements(link, &self.dtypes[index]))
                .or_else(|| differ(ErrorKind::Shape, name, statements(link, &self.shapes[index])))
        };
        differ(ErrorKind::Argument, "the call".into(), calls)
            .or_else(|| (0..self.shapes.len()).find_map(in_operand))
            .unwrap_or_else(|| error!(Shape, "the ranks' shapes differ"))
    }
}

/// The kinds of error that preparing a call can return.
const KINDS: [ErrorKind; 5] = [
    ErrorKind::Device,
    ErrorKind::Shape,
    ErrorKind::DType,
    ErrorKind::Argument,
    ErrorKind::OutOfMemory,
];

fn position_of_kind(error: &Error) -> i64 {
    KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0) as i64
}

/// Tells the other ranks that this rank is leaving, by joining the agreement of whichever call they are in.
pub fn leave(link: &Link) {
    let request = Request { call: LEAVING.into(), dtypes: Vec::new(), shapes: Vec::new() };
    let _ = request.settle(link, Ok(()));
}

fn has_left(rank: usize) -> Error {
    error!(Device, "rank {rank} has left the team")
}

/// Hashes with FNV-1a, which unlike the standard library's hash is the same in every build.
fn digest<'a>(words: impl Iterator<Item = &'a String>) -> i64 {
    let bytes = words.flat_map(|word| word.bytes().chain([0]));
    bytes.fold(0xcbf2_9ce4_8422_2325u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    }) as i64
}

fn greatest<const N: usize>(link: &Link, own: [i64; N]) -> [i64; N] {
    let mut all = [0; N];
    link.communicator.all_reduce_into(&own[..], &mut all[..], SystemOperation::max());
    all
}

/// Gathers one string from each rank.
fn statements(link: &Link, own: &str) -> Vec<String> {
    let (mut own, mut all) = (own.as_bytes().to_vec(), vec![0; STATEMENT * link.place.size]);
    own.resize(STATEMENT, 0);
    link.all_gather(&own, &mut all);
    all.chunks(STATEMENT)
        .map(|bytes| String::from_utf8_lossy(bytes).trim_end_matches('\0').into())
        .collect()
}

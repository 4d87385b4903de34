//! Runs the work of a repeated plan as one CUDA graph.
//!
//! The work is collected first and captured afterwards, so a capture contains only launches. If a capture fails,
//! nothing has run yet, and the work can be issued in the usual way.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hasher},
    sync::PoisonError,
};

use super::{
    api::{RawExecutable, RawGraph, RawStream},
    blas::Blas,
    context::call,
    objects::CAPTURES,
    work::Work,
};
use crate::base::Result;

const MAX_GRAPHS: usize = 64;
/// A graph costs about as much to launch as this many kernels.
const LEAST_WORK: usize = 3;
/// The capture mode that lets other threads keep allocating during a capture.
const CAPTURE_THREAD_LOCAL: i32 = 1;

/// A cache of graphs, least recently used first. The stream that owns it enters the CUDA context on its behalf.
#[derive(Default)]
pub struct Graphs(VecDeque<CachedGraph>);

struct CachedGraph {
    structure: u64,
    /// `None` until work of this structure has been seen twice. Holding the work keeps the graph's kernels loaded.
    graph: Option<(Executable, Vec<Work>)>,
}

struct Captured(RawGraph);

struct Executable(RawExecutable);

impl Graphs {
    pub fn run(&mut self, work: Vec<Work>, stream: RawStream, blas: Option<&Blas>) -> Result<()> {
        let issue = |work: &[Work]| work.iter().try_for_each(|work| work.issue(stream, blas));
        if work.len() < LEAST_WORK {
            return issue(&work);
        }
        let Some(graph) = self.visit(&work) else { return issue(&work) };
        let (executable, held) = match graph.take() {
            Some(same) if same.1 == work => same,
            old => match Captured::of(stream, || issue(&work)).and_then(|it| it.make(old)) {
                Ok(executable) => (executable, work),
                Err(_) => return issue(&work),
            },
        };
        let (executable, _) = graph.insert((executable, held));
        // SAFETY: the graph holds exactly the requested work, on memory that is alive.
        unsafe { call!(cuGraphLaunch(executable.0, stream)) }
    }

    /// Records a use of this work's structure, and returns the cache entry for its graph. Returns `None` the first time
    /// that the structure is seen.
    fn visit(&mut self, work: &[Work]) -> Option<&mut Option<(Executable, Vec<Work>)>> {
        let mut hasher = DefaultHasher::new();
        work.iter().for_each(|work| work.hash_structure(&mut hasher));
        let structure = hasher.finish();
        let known = self
            .0
            .iter()
            .rposition(|known| known.structure == structure)
            .and_then(|at| self.0.remove(at));
        let is_known = known.is_some();
        if self.0.len() == MAX_GRAPHS {
            self.0.pop_front();
        }
        self.0.push_back(known.unwrap_or(CachedGraph { structure, graph: None }));
        self.0.back_mut().filter(|_| is_known).map(|known| &mut known.graph)
    }
}

impl Captured {
    fn of(stream: RawStream, issue: impl FnOnce() -> Result<()>) -> Result<Captured> {
        let _capturing = CAPTURES.read().unwrap_or_else(PoisonError::into_inner);
        let mut graph = RawGraph::default();
        // SAFETY: the stream is alive, and its lock keeps other threads from using it.
        let issued = unsafe {
            call!(cuStreamBeginCapture_v2(stream, CAPTURE_THREAD_LOCAL))?;
            let issued = issue();
            call!(cuStreamEndCapture(stream, &mut graph))?;
            issued
        };
        let captured = Captured(graph);
        issued.map(|()| captured)
    }

    /// Makes an executable graph. It updates `old` if possible, since that is faster than instantiating a new graph.
    fn make(self, old: Option<(Executable, Vec<Work>)>) -> Result<Executable> {
        let mut made = RawExecutable::default();
        // SAFETY: both graphs are alive, and launches in flight keep their own arguments.
        unsafe {
            if let Some((old, _work)) = old
                && call!(cuGraphExecUpdate_v2(old.0, self.0, &mut [0; 3])).is_ok()
            {
                return Ok(old);
            }
            call!(cuGraphInstantiateWithFlags(&mut made, self.0, 0)).map(|()| Executable(made))
        }
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        // SAFETY: this owns the graph.
        let _ = unsafe { call!(cuGraphDestroy(self.0)) };
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: this owns the graph, and a launch in flight still runs to completion.
        let _ = unsafe { call!(cuGraphExecDestroy(self.0)) };
    }
}

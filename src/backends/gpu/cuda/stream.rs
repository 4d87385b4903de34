//! The CUDA implementation of `Stream`, on which a context enqueues its work.
#![allow(unsafe_code)]

use std::{
    collections::HashSet,
    mem,
    sync::{Arc, Mutex},
};

use smallvec::SmallVec;

use super::{
    api::RawStream,
    blas::{Blas, BlasGemm, BlasLibrary, GemmConfig},
    context::{Context, call},
    event::Event,
    graphs::Graphs,
    objects::{Allocation, Module},
    staging::Staging,
    work::{self, LoadedKernel, Work},
};
use crate::{
    backends::gpu::{
        driver::{Gemm, Object, Stream, foreign, own},
        launch::{MAX_BUFFERS, MAX_WORDS},
    },
    base::{Error, Result, ensure, lock},
};

const NON_BLOCKING: u32 = 1;
const MAX_ACCEPTED_CONFIGS: usize = 4096;

pub struct CudaStream {
    context: Context,
    raw: RawStream,
    library: Arc<BlasLibrary>,
    uses_graphs: bool,
    state: Mutex<State>,
    /// Created on first use, like the cuBLAS handle, because creating either takes milliseconds.
    staging: Mutex<Option<Staging>>,
}

#[derive(Default)]
struct State {
    blas: Option<Blas>,
    /// While a plan is being collected for a graph, the work that has not been issued yet.
    waiting: Option<Vec<Work>>,
    /// The error from issuing some of that work early. Another thread may have forced the work out, so the error is
    /// kept for the plan to report.
    failure: Option<Error>,
    /// The GEMM configurations that cuBLAS has accepted before. Only these can be deferred, since cuBLAS will not
    /// decline them.
    accepted: HashSet<GemmConfig>,
    graphs: Graphs,
}

/// An event that any thread may drop, because its destructor enters the CUDA context.
struct Recorded {
    context: Context,
    /// `None` only during the drop.
    event: Option<Event>,
}

impl Drop for Recorded {
    fn drop(&mut self) {
        match self.context.enter() {
            Ok(_entered) => drop(self.event.take()),
            Err(_) => mem::forget(self.event.take()),
        }
    }
}

impl CudaStream {
    pub fn new(context: Context, library: Arc<BlasLibrary>, uses_graphs: bool) -> Result<Self> {
        let (_entered, mut raw) = (context.enter()?, RawStream::default());
        // SAFETY: the call takes only flags.
        unsafe { call!(cuStreamCreate(&mut raw, NON_BLOCKING))? };
        let (state, staging) = Default::default();
        Ok(CudaStream { context, raw, library, uses_graphs, state, staging })
    }

    /// Runs `action` on the stream, after issuing any deferred work, and outside any graph capture.
    fn in_order<R>(&self, action: impl FnOnce() -> Result<R>) -> Result<R> {
        let _entered = self.context.enter()?;
        let mut state = self.uses_graphs.then(|| lock(&self.state));
        if let Some(state) = &mut state {
            state.issue_waiting(self.raw);
        }
        action()
    }

    fn transfer(&self, transfer: impl FnOnce(&mut Staging) -> Result<()>) -> Result<()> {
        self.in_order(|| match &mut *lock(&self.staging) {
            Some(staging) => transfer(staging),
            none => transfer(none.insert(Staging::new(self.raw)?)),
        })
    }
}

impl State {
    fn issue_waiting(&mut self, stream: RawStream) {
        let mut waiting = self.waiting.iter_mut().flat_map(|waiting| waiting.drain(..));
        if self.failure.is_none() {
            self.failure = waiting.try_for_each(|it| it.issue(stream, self.blas.as_ref())).err();
        }
    }

    fn multiply(&mut self, stream: RawStream, product: BlasGemm) -> Result<bool> {
        if let Some(waiting) =
            self.waiting.as_mut().filter(|_| self.accepted.contains(&product.config))
        {
            waiting.push(Work::Gemm(product));
            return Ok(true);
        }
        self.issue_waiting(stream);
        self.failure.take().map_or(Ok(()), Err)?;
        let is_accepted = self.blas.as_ref().map_or(Ok(false), |blas| blas.multiply(&product))?;
        if is_accepted && self.waiting.is_some() {
            if self.accepted.len() == MAX_ACCEPTED_CONFIGS {
                self.accepted.clear();
            }
            self.accepted.insert(product.config);
        }
        Ok(is_accepted)
    }
}

impl Stream for CudaStream {
    fn clear(&self, memory: &Object, bytes: usize) -> Result<()> {
        let address = own::<Allocation>(memory)?.address;
        // SAFETY: the caller has just allocated at least `bytes` bytes at this address.
        self.in_order(|| unsafe { call!(cuMemsetD8Async(address, 0, bytes, self.raw)) })
    }

    fn upload(&self, bytes: &[u8], to: &Object) -> Result<()> {
        self.transfer(|staging| staging.upload(bytes, own(to)?))
    }

    fn download(&self, from: &Object, bytes: &mut [u8]) -> Result<()> {
        self.transfer(|staging| staging.download(own(from)?, bytes))
    }

    fn launch(
        &self,
        kernel: Arc<Object>,
        groups: u32,
        buffers: &[&Object],
        words: &[u64],
    ) -> Result<()> {
        let mut arguments = SmallVec::<[u64; MAX_BUFFERS + MAX_WORDS]>::new();
        for &buffer in buffers {
            arguments.push(own::<Allocation>(buffer)?.address);
        }
        arguments.extend_from_slice(words);
        let module = kernel.downcast::<Module>().map_err(|_| foreign())?;
        if let Some(waiting) = &mut lock(&self.state).waiting {
            let (kernel, arguments) = (LoadedKernel(module), arguments[..].into());
            waiting.push(Work::Launch { kernel, groups, arguments });
            return Ok(());
        }
        let _entered = self.context.enter()?;
        work::launch(self.raw, module.function, groups, &arguments)
    }

    fn multiply(&self, gemms: &[Gemm]) -> Result<bool> {
        let (_entered, mut state) = (self.context.enter()?, lock(&self.state));
        if state.blas.is_none() {
            state.blas = Some(Blas::new(&self.library, self.context, self.raw, self.uses_graphs)?);
        }
        for (index, gemm) in gemms.iter().enumerate() {
            if !BlasGemm::of(gemm)?.map_or(Ok(false), |it| state.multiply(self.raw, it))? {
                ensure!(
                    index == 0,
                    Device,
                    "cuBLAS accepted only part of a batch of matrix products"
                );
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn record(&self) -> Result<Box<Object>> {
        let event = self.in_order(|| Event::after(self.raw))?;
        Ok(Box::new(Recorded { context: self.context, event: Some(event) }))
    }

    fn wait_for(&self, event: &Object) -> Result<()> {
        let recorded = own::<Recorded>(event)?;
        self.in_order(|| recorded.event.iter().try_for_each(|event| event.hold_back(self.raw)))
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.in_order(|| unsafe { call!(cuStreamSynchronize(self.raw)) })
    }

    fn gathers_plans(&self) -> bool {
        self.uses_graphs
    }

    fn begin_plan(&self) {
        lock(&self.state).waiting.get_or_insert_default();
    }

    fn end_plan(&self) -> Result<()> {
        let State { blas, waiting, failure, graphs, .. } = &mut *lock(&self.state);
        let work = waiting.take().unwrap_or_default();
        let _entered = failure.take().map_or_else(|| self.context.enter(), Err)?;
        graphs.run(work, self.raw, blas.as_ref())
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        // Ignore errors: a stream that has failed no longer uses any resources.
        let _ = self.synchronize();
        let parts = (lock(&self.staging).take(), mem::take(&mut *lock(&self.state)));
        let Ok(_entered) = self.context.enter() else { return mem::forget(parts) };
        drop(parts);
        // SAFETY: this owns the stream.
        let _ = unsafe { call!(cuStreamDestroy_v2(self.raw)) };
    }
}

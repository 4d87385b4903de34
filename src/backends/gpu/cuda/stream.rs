//! One context's stream.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr, sync::Mutex};

use cudarc::driver::sys::*;
use smallvec::SmallVec;

use super::{
    Allocation, Context, Handle, Module, blas::Blas, call, event::Event, staging::Staging,
};
use crate::{
    backends::gpu::{
        driver::{Gemm, Object, Stream, THREADS, own},
        launch::{MAX_BUFFERS, MAX_WORDS},
    },
    base::{Result, lock},
};

pub struct CudaStream {
    context: Context,
    stream: Handle<CUstream_st>,
    // Both take milliseconds to make, so they wait for their first use.
    staging: Mutex<Option<Staging>>,
    blas: Mutex<Option<Blas>>,
}

impl CudaStream {
    pub fn new(context: Context) -> Result<CudaStream> {
        context.bind()?;
        let mut stream = ptr::null_mut();
        // SAFETY: `stream` takes the answer.
        unsafe {
            call!(cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?
        };
        Ok(CudaStream {
            context,
            stream: Handle(stream),
            staging: Mutex::default(),
            blas: Mutex::default(),
        })
    }

    fn with<T, R>(
        &self,
        slot: &Mutex<Option<T>>,
        make: fn(&Handle<CUstream_st>) -> Result<T>,
        work: impl FnOnce(&mut T) -> Result<R>,
    ) -> Result<R> {
        self.context.bind()?;
        match &mut *lock(slot) {
            Some(made) => work(made),
            empty => work(empty.insert(make(&self.stream)?)),
        }
    }
}

impl Stream for CudaStream {
    fn clear(&self, memory: &Object, bytes: usize) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the caller has just allocated so many bytes.
        unsafe {
            call!(cuMemsetD8Async(own::<Allocation>(memory)?.address, 0, bytes, self.stream.0))
        }
    }

    fn upload(&self, bytes: &[u8], to: &Object) -> Result<()> {
        self.with(&self.staging, Staging::new, |staging| staging.upload(bytes, own(to)?))
    }

    fn download(&self, from: &Object, bytes: &mut [u8]) -> Result<()> {
        self.with(&self.staging, Staging::new, |staging| staging.download(own(from)?, bytes))
    }

    fn launch(
        &self,
        kernel: &Object,
        groups: u32,
        buffers: &[&Object],
        words: &[u64],
    ) -> Result<()> {
        // Pointers and words are all 8 bytes, so the arguments have no padding between them.
        let mut arguments = SmallVec::<[u64; MAX_BUFFERS + MAX_WORDS]>::new();
        for &buffer in buffers {
            arguments.push(own::<Allocation>(buffer)?.address);
        }
        arguments.extend_from_slice(words);
        let mut size = size_of_val(&arguments[..]);
        let mut extra: [*mut c_void; 5] = [
            ptr::without_provenance_mut(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize),
            arguments.as_mut_ptr().cast(),
            ptr::without_provenance_mut(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize),
            (&raw mut size).cast(),
            ptr::without_provenance_mut(CU_LAUNCH_PARAM_END_AS_INT as usize),
        ];
        let (function, stream) = (own::<Module>(kernel)?.function.0, self.stream.0);
        self.context.bind()?;
        // SAFETY: these are the arguments of `source/entry.cl`, which the call copies, and the front
        // end has checked that the axes in the words stay within the buffers.
        unsafe {
            call!(cuLaunchKernel(
                function,
                groups,
                1,
                1,
                THREADS as u32,
                1,
                1,
                0,
                stream,
                ptr::null_mut(),
                extra.as_mut_ptr()
            ))
        }
    }

    fn multiply(&self, gemm: &Gemm) -> Result<bool> {
        self.with(&self.blas, Blas::new, |blas| blas.multiply(gemm))
    }

    fn wait_for(&self, other: &dyn Stream) -> Result<()> {
        self.context.bind()?;
        Event::after(&own::<CudaStream>(other)?.stream)?.hold_back(&self.stream)
    }

    fn synchronize(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.stream.0)) }
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        let parts = (lock(&self.staging).take(), lock(&self.blas).take());
        if self.context.bind().is_err() {
            return std::mem::forget(parts);
        }
        // A stream that has failed uses nothing any more.
        let _ = self.synchronize();
        drop(parts);
        // SAFETY: this owns the stream.
        let _ = unsafe { call!(cuStreamDestroy_v2(self.stream.0)) };
    }
}

//! Device allocations and loaded modules, which can be dropped on any thread.
#![allow(unsafe_code)]

use std::sync::{PoisonError, RwLock};

use super::{
    api::{Address, RawFunction, RawModule},
    context::{Context, call},
    nvrtc::Image,
};
use crate::base::Result;

/// Each graph capture holds this lock for reading, because synchronising the whole context would invalidate the
/// capture.
pub static CAPTURES: RwLock<()> = RwLock::new(());

pub struct Allocation {
    context: Context,
    pub address: Address,
}

impl Allocation {
    pub fn new(context: Context, bytes: usize) -> Result<Allocation> {
        let (_entered, mut address) = (context.enter()?, 0);
        // SAFETY: the call takes only a size.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes))? };
        Ok(Allocation { context, address })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        // SAFETY: this owns the memory, and all work that uses it has finished.
        let _ = unsafe { call!(cuMemFree_v2(self.address)) };
    }
}

pub struct Module {
    context: Context,
    module: RawModule,
    pub function: RawFunction,
}

impl Module {
    pub fn load(context: Context, image: &Image) -> Result<Module> {
        let (_entered, mut loaded) = (context.enter()?, RawModule::default());
        // SAFETY: an `Image` is a complete cubin, or NUL-terminated PTX.
        unsafe {
            call!(cuModuleLoadData(&mut loaded, image.bytes().as_ptr()))?;
            let mut module = Module { context, module: loaded, function: RawFunction::default() };
            call!(cuModuleGetFunction(&mut module.function, loaded, c"run".as_ptr()))?;
            Ok(module)
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        let _no_capture = CAPTURES.write().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: this owns the module, and first waits for all of its launches to finish.
        let _ =
            unsafe { call!(cuCtxSynchronize()).and_then(|()| call!(cuModuleUnload(self.module))) };
    }
}

//! The cache of compiled kernels for one device.
//!
//! Compiling takes longer than thousands of small launches. So each kernel has a general module, which reads dtypes,
//! ranks and the program as data. Once a specialisation has done enough work, it gets its own module, compiled from the
//! same source with those values as constants.
//!
//! Both modules give bit-identical results, so the general module serves small launches while the specialised module
//! compiles in the background. A large launch waits for its specialised module, which compiles faster than the general
//! module and runs several times as fast.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use smallvec::SmallVec;

use super::{
    background,
    driver::{Driver, Object},
    launch::Launch,
    setting,
    source::{self, Signature},
};
use crate::base::{DType, ErrorKind, Result, lock};

const MAX_SPECIALISATIONS: usize = 1024;
/// The fixed cost that each launch adds to the work count, in elements.
const LAUNCH_WORK: usize = 1 << 16;
const WORK_TO_SPECIALISE: usize = 256 * LAUNCH_WORK;

pub struct Modules {
    policy: SpecialisePolicy,
    specialisations: Mutex<Specialisations>,
}

/// When to compile specialised modules.
#[derive(Clone, Copy, PartialEq)]
enum SpecialisePolicy {
    Always,
    AfterEnoughWork,
    Never,
}

#[derive(Default)]
struct Specialisations {
    known: HashMap<Key, Specialisation>,
    clock: u64,
}

#[derive(PartialEq, Eq, Hash)]
struct Key(&'static str, DType, Signature, SmallVec<[u64; 32]>);

#[derive(Default)]
struct Specialisation {
    work: usize,
    last_use: u64,
    slot: Arc<Slot>,
}

#[derive(Default)]
struct Slot {
    kernel: OnceLock<Arc<Object>>,
    /// Held while a caller compiles, so that other callers wait only if they need the same kernel.
    compiling: Mutex<()>,
    /// Whether a background compilation has been started. It stays set if that fails, so the general module stays in
    /// use.
    is_requested: AtomicBool,
    /// Whether compiling for a large launch has failed, so that later launches do not try again.
    has_failed: AtomicBool,
}

pub struct Module {
    pub kernel: Arc<Object>,
    pub signature: Signature,
}

impl Modules {
    pub fn new() -> Result<Modules> {
        let policy = setting(
            "BLOBMATH_SPECIALIZE",
            [("always", SpecialisePolicy::Always), ("never", SpecialisePolicy::Never)],
        )?;
        Ok(Modules {
            policy: policy.unwrap_or(SpecialisePolicy::AfterEnoughWork),
            specialisations: Mutex::default(),
        })
    }

    /// Returns the module to use for a launch, given its number of argument words and its amount of work.
    pub fn find(
        &self,
        driver: &Arc<dyn Driver>,
        launch: &Launch,
        words: usize,
        work: usize,
    ) -> Result<Module> {
        let signature = Signature::new(launch, words, true);
        if let Some(kernel) = self.find_specialised(driver, launch, signature, work)? {
            return Ok(Module { kernel, signature });
        }
        let signature = Signature::new(launch, words, false);
        let source = || source::assemble(driver.properties(), launch, signature);
        let slot = self.visit(Key::new(launch, signature), work).1;
        Ok(Module { kernel: slot.get_or_compile(|| driver.compile(&source()))?, signature })
    }

    /// Returns the launch's specialised kernel, if it is ready or is worth waiting for.
    pub fn find_specialised(
        &self,
        driver: &Arc<dyn Driver>,
        launch: &Launch,
        signature: Signature,
        work: usize,
    ) -> Result<Option<Arc<Object>>> {
        if self.policy == SpecialisePolicy::Never {
            return Ok(None);
        }
        let (earlier_work, slot) = self.visit(Key::new(launch, signature), work);
        let source = || source::assemble(driver.properties(), launch, signature);
        let compiled = || slot.get_or_compile(|| driver.compile(&source()));
        if self.policy == SpecialisePolicy::Always || slot.kernel.get().is_some() {
            return compiled().map(Some);
        }
        if work >= WORK_TO_SPECIALISE && !slot.has_failed.load(Relaxed) {
            return match compiled() {
                Err(error) if error.kind() != ErrorKind::OutOfMemory => {
                    slot.has_failed.store(true, Relaxed);
                    Ok(None)
                }
                outcome => outcome.map(Some),
            };
        }
        if earlier_work == 0
            && let Some(kernel) = driver.load_stored(&source)
        {
            return Ok(Some(slot.kernel.get_or_init(|| kernel).clone()));
        }
        if earlier_work >= WORK_TO_SPECIALISE && !slot.is_requested.swap(true, Relaxed) {
            let is_started = background::start(|| {
                let (driver, slot, source) = (driver.clone(), slot.clone(), source());
                move || drop(slot.get_or_compile(|| driver.compile(&source)))
            });
            slot.is_requested.store(is_started, Relaxed);
        }
        Ok(None)
    }

    /// Adds to a specialisation's work count. Returns the previous count, and the slot for its kernel.
    fn visit(&self, key: Key, work: usize) -> (usize, Arc<Slot>) {
        // Unloading a kernel waits for the device, so evicted entries are dropped after the lock is released.
        let mut evicted = Vec::new();
        let Specialisations { known, clock } = &mut *lock(&self.specialisations);
        if known.len() >= MAX_SPECIALISATIONS {
            let mut uses: Vec<u64> = known.values().map(|entry| entry.last_use).collect();
            let oldest_kept = *uses.select_nth_unstable(MAX_SPECIALISATIONS / 4).1;
            evicted.extend(known.extract_if(|_, entry| entry.last_use < oldest_kept));
        }
        *clock += 1;
        let entry = known.entry(key).or_default();
        let earlier = entry.work;
        (entry.work, entry.last_use) =
            (earlier.saturating_add(work).saturating_add(LAUNCH_WORK), *clock);
        (earlier, entry.slot.clone())
    }
}

impl Slot {
    fn get_or_compile(&self, compile: impl FnOnce() -> Result<Arc<Object>>) -> Result<Arc<Object>> {
        let _alone = self.kernel.get().is_none().then(|| lock(&self.compiling));
        match self.kernel.get() {
            Some(kernel) => Ok(kernel.clone()),
            None => compile().map(|kernel| self.kernel.get_or_init(|| kernel).clone()),
        }
    }
}

impl Key {
    fn new(launch: &Launch, signature: Signature) -> Key {
        let settings = launch.settings.iter().filter(|setting| signature.compiles_in(setting.1));
        let steps = launch
            .code
            .filter(|_| signature.is_specialised)
            .into_iter()
            .flat_map(|code| &code.steps);
        Key(
            launch.kernel.name,
            launch.real,
            signature,
            settings.map(|setting| setting.2).chain(steps.copied()).collect(),
        )
    }
}

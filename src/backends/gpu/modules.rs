//! The compiled kernels of one device.
//!
//! Compiling takes longer than thousands of small launches. So each kernel has a general module,
//! which reads dtypes, ranks and the program as data. A specialisation that has done enough work gets a
//! module of its own, from the same source with those as constants. Both give the same bits.

use std::{
    collections::HashMap,
    env,
    sync::{Arc, Mutex},
};

use smallvec::SmallVec;

use super::{
    driver::{Driver, Object},
    launch::Launch,
    source::{self, Signature},
};
use crate::base::{DType, Result, error, lock};

const MAX_SPECIALISATIONS: usize = 1024;
/// What a launch counts for by itself, in elements.
const LAUNCH_WORK: usize = 1 << 16;
const WORK_TO_SPECIALISE: usize = 256 * LAUNCH_WORK;

pub struct Modules {
    work_to_specialise: Option<usize>,
    specialisations: Mutex<Specialisations>,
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
    /// Has a lock of its own, so that compiling holds up no other kernel.
    kernel: Arc<Mutex<Option<Arc<Object>>>>,
}

pub struct Module {
    pub kernel: Arc<Object>,
    pub signature: Signature,
}

impl Modules {
    pub fn new() -> Result<Modules> {
        let setting = env::var_os("BLOBMATH_SPECIALIZE").unwrap_or_default();
        let work_to_specialise =
            match setting.to_string_lossy().trim().to_ascii_lowercase().as_str() {
                "" => Some(WORK_TO_SPECIALISE),
                "always" => Some(0),
                "never" => None,
                _ => {
                    return Err(error!(
                        Device,
                        "BLOBMATH_SPECIALIZE is {setting:?}, but must be always or never"
                    ));
                }
            };
        Ok(Modules { work_to_specialise, specialisations: Mutex::default() })
    }

    /// The module for a launch of so many words, which does so much work.
    pub fn find(
        &self,
        driver: &dyn Driver,
        launch: &Launch,
        words: usize,
        work: usize,
    ) -> Result<Module> {
        let visit = |is_specialised| {
            let signature = Signature::new(launch, words, is_specialised);
            (signature, self.visit(Key::new(launch, signature), work))
        };
        let (signature, (_, slot)) = match visit(true) {
            own @ (_, (done, _))
                if self.work_to_specialise.is_some_and(|enough| done >= enough) =>
            {
                own
            }
            _ => visit(false),
        };
        let mut slot = lock(&slot);
        let kernel = match &*slot {
            Some(kernel) => kernel,
            None => slot.insert(driver.compile(&source::assemble(
                driver.properties(),
                launch,
                signature,
            ))?),
        };
        Ok(Module { kernel: kernel.clone(), signature })
    }

    /// Counts work for a specialisation, and returns its total and the place for its kernel.
    fn visit(&self, key: Key, work: usize) -> (usize, Arc<Mutex<Option<Arc<Object>>>>) {
        // Unloading a kernel waits for the device, so these are dropped after the lock.
        let mut evicted = Vec::new();
        let Specialisations { known, clock } = &mut *lock(&self.specialisations);
        if known.len() >= MAX_SPECIALISATIONS {
            let mut uses: Vec<u64> = known.values().map(|entry| entry.last_use).collect();
            let oldest_kept = *uses.select_nth_unstable(MAX_SPECIALISATIONS / 4).1;
            evicted.extend(known.extract_if(|_, entry| entry.last_use < oldest_kept));
        }
        *clock += 1;
        let entry = known.entry(key).or_default();
        (entry.work, entry.last_use) =
            (entry.work.saturating_add(work).saturating_add(LAUNCH_WORK), *clock);
        (entry.work, entry.kernel.clone())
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

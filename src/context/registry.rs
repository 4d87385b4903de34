//! The registry of kernel tables, which maps each device name to a factory.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use super::Device;
use crate::{
    base::{Result, ensure, error, lock},
    table::{Checked, Kernels, Setup},
};

type Factory = Arc<dyn Fn(&Setup) -> Result<Box<dyn Kernels>> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Table {
    pub first: Device,
    pub factory: Factory,
    /// The number of the table's devices that are worth trying to open.
    pub count: fn() -> usize,
    /// Whether the table's first device is present and is faster than the CPU.
    pub is_accelerator: fn() -> bool,
}

/// The tables whose devices print their ordinal even when it is 0.
pub(super) const GPU_TABLES: [&str; 2] = ["cuda", "opencl"];

fn tables() -> MutexGuard<'static, Vec<Table>> {
    // The back ends are in a higher layer than this module, so they implement `Table::built_in` themselves.
    static TABLES: LazyLock<Mutex<Vec<Table>>> = LazyLock::new(|| Mutex::new(Table::built_in()));
    lock(&TABLES)
}

impl Table {
    pub fn new<K: Kernels + 'static>(
        name: &str,
        factory: impl Fn(&Setup) -> Result<K> + Send + Sync + 'static,
    ) -> Table {
        Table {
            first: Device { name: name.to_owned().into(), ordinal: 0 },
            factory: Arc::new(move |setup| Ok(Box::new(factory(setup)?))),
            count: || 1,
            is_accelerator: || false,
        }
    }
}

/// The first device of the kernel table called `name`, whether or not it can be opened.
pub(super) fn named(name: &str) -> Option<Device> {
    tables()
        .iter()
        .find(|table| table.first.name.eq_ignore_ascii_case(name))
        .map(|table| table.first.clone())
}

/// The devices that are worth trying to open.
pub(super) fn candidates() -> impl Iterator<Item = Device> {
    let tables = tables().clone();
    tables.into_iter().flat_map(|table| {
        (0..(table.count)()).map(move |ordinal| Device { ordinal, ..table.first.clone() })
    })
}

/// The devices that are expected to be faster than the CPU, fastest first.
pub(super) fn accelerators() -> impl Iterator<Item = Device> {
    let tables = tables().clone();
    tables.into_iter().filter(|table| (table.is_accelerator)()).map(|table| table.first)
}

/// Adds a kernel table under `name`, and returns its first device. Each context on that device
/// calls `factory` once.
///
/// ```
/// # use blobmath::{kernels::*, *};
/// struct Idle;
/// impl Kernels for Idle {}
///
/// let device = register("idle", |_| Ok(Idle))?;
/// assert_eq!("idle".parse::<Device>()?, device);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// `Argument` if the name is taken, or is not made of ASCII letters, digits, `-` and `_`.
pub fn register<K: Kernels + 'static>(
    name: &str,
    factory: impl Fn(&Setup) -> Result<K> + Send + Sync + 'static,
) -> Result<Device> {
    let is_plain =
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    ensure!(
        is_plain,
        Argument,
        "register: the name is {name:?}, but must be letters, digits, `-` and `_`"
    );
    let mut tables = tables();
    let is_taken = tables
        .iter()
        .map(|table| &*table.first.name)
        .chain(["auto"])
        .any(|it| it.eq_ignore_ascii_case(name));
    ensure!(!is_taken, Argument, "register: the name {name:?} is taken");
    tables.push(Table::new(name, factory));
    Ok(tables[tables.len() - 1].first.clone())
}

/// Opens the kernel table of `device` so that another table can wrap it. `setup` is what the wrapper's factory received
/// from its context.
///
/// The returned table checks each call. A call whose operands are not in the table's memory, or that is larger than its
/// `Fusion` allows, is an `Argument` error.
///
/// ```
/// # use blobmath::{kernels::*, *};
/// struct Wrapper(Box<dyn Kernels>);
///
/// impl Kernels for Wrapper {
///     fn base(&self) -> Option<&dyn Kernels> {
///         Some(&*self.0)
///     }
/// }
///
/// let device = register("wrapper", |setup| open(&Device::cpu(), setup).map(Wrapper))?;
/// assert_eq!(device.describe(), Device::cpu().describe());
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// Any error that the table's factory returns.
pub fn open(device: &Device, setup: &Setup) -> Result<Box<dyn Kernels>> {
    Ok(Box::new(Checked::new(open_for_front_end(device, setup)?)))
}

pub(super) fn open_for_front_end(device: &Device, setup: &Setup) -> Result<Box<dyn Kernels>> {
    let factory = tables()
        .iter()
        .find(|table| table.first.name == device.name)
        .map(|table| table.factory.clone());
    let factory = factory.ok_or_else(|| error!(Device, "{device} names no kernel table"))?;
    factory(&Setup { ordinal: device.ordinal, ..setup.clone() })
}

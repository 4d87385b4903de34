//! Names, parses and lists devices.

use std::{
    borrow::Cow,
    cell::RefCell,
    fmt,
    io::{self, Write},
    str::FromStr,
    sync::Once,
};

use super::{ContextBuilder, registry};
use crate::base::{Error, Result, ensure, error};

/// A device to compute on, like `torch.device`: the name of a registered kernel table, and an ordinal.
///
/// It parses from and prints as `cpu`, `reference`, `blas`, `cuda:0`, `opencl:1` or a
/// [registered](crate::kernels::register) name. `auto` parses to the fastest available device. If `auto` skips a GPU
/// that fails to open, it prints the reason to standard error, once.
///
/// ```
/// # use blobmath::Device;
/// assert_eq!("cpu".parse::<Device>()?, Device::cpu());
/// # Ok::<(), blobmath::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    pub(super) name: Cow<'static, str>,
    pub(super) ordinal: usize,
}

impl Device {
    /// The CPU, with the optimised kernels.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Device::cpu().to_string(), "cpu");
    /// ```
    pub fn cpu() -> Device {
        Device { name: "cpu".into(), ordinal: 0 }
    }

    /// Lists the devices that can be opened on this machine.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert!(Device::all().contains(&Device::cpu()));
    /// ```
    pub fn all() -> Vec<Device> {
        registry::candidates().filter(Device::opens).collect()
    }

    fn fastest() -> Device {
        static HAS_WARNED: Once = Once::new();
        let opens = |device: &Device| {
            let warn =
                |error| drop(writeln!(io::stderr(), "blobmath: `auto` passes over a GPU: {error}"));
            ContextBuilder::new(device.clone())
                .open()
                .map_err(|error| HAS_WARNED.call_once(|| warn(error)))
                .is_ok()
        };
        registry::accelerators().find(opens).unwrap_or_else(Device::cpu)
    }

    fn opens(&self) -> bool {
        ContextBuilder::new(self.clone()).open().is_ok()
    }

    /// Returns a human-readable description, such as `AMD EPYC, AVX2, 2 threads`. If the device cannot be opened,
    /// returns the reason instead.
    ///
    /// ```
    /// # use blobmath::*;
    /// for device in Device::all() {
    ///     println!("{device}: {}", device.describe());
    /// }
    /// ```
    pub fn describe(&self) -> String {
        ContextBuilder::new(self.clone())
            .open()
            .map_or_else(|error| error.to_string(), |session| session.describe())
    }

    /// Lists the names of [`Device::all`], to append to an error message.
    pub(super) fn list_present() -> String {
        thread_local!(static LISTING: RefCell<()> = const { RefCell::new(()) });
        LISTING.with(|listing| {
            // Guard against recursion: listing opens each kernel table, and a user's factory may itself ask for a
            // missing device.
            let Ok(_once) = listing.try_borrow_mut() else { return String::new() };
            let names: Vec<String> = Device::all().iter().map(Device::to_string).collect();
            format!("present: {}", names.join(", "))
        })
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, ordinal) =
            text.split_once(':').map_or((text, None), |(name, ordinal)| (name, Some(ordinal)));
        let name = name.trim();
        if name.eq_ignore_ascii_case("auto") {
            ensure!(
                ordinal.is_none(),
                Device,
                "device: {text:?} has an ordinal, but `auto` takes none"
            );
            return Ok(Device::fastest());
        }
        let missing = |what| error!(Device, "device: {text:?} {what}; {}", Device::list_present());
        let device = registry::named(name).ok_or_else(|| missing("names no kernel table"))?;
        let ordinal = ordinal.map_or(Ok(0), |ordinal| ordinal.trim().parse());
        Ok(Device {
            ordinal: ordinal.map_err(|_| missing("needs a whole number after its colon"))?,
            ..device
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.ordinal {
            0 if !registry::GPU_TABLES.contains(&&*self.name) => f.pad(&self.name),
            ordinal => f.pad(&format!("{}:{ordinal}", self.name)),
        }
    }
}

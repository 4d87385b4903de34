//! Chooses versions of NVRTC and cuBLAS that are compatible with the installed driver and the device.

use std::{error::Error as _, fmt, path::PathBuf};

use super::{
    api::{BlasApi, DriverApi, NvrtcApi, Unusable},
    search::{self, Wanted},
};
use crate::base::{Error, Result, error};

/// The major versions whose functions `api.rs` declares, newest first.
const MAJORS: [i32; 2] = [13, 12];
/// CUDA 13 does not support devices older than Turing.
const FIRST_OF_CUDA_13: Capability = 75;

/// A compute capability as one number, such as 90 for `sm_90`.
pub type Capability = i32;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

impl Version {
    /// The major versions of the libraries that a driver of this version can run, which are those up to its own.
    pub fn majors(self) -> impl Iterator<Item = i32> {
        MAJORS.into_iter().filter(move |&major| major <= self.0)
    }
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Unusable::Missing(error) => write!(f, "{}", error.source().unwrap_or(error)),
            Unusable::Lacks(function) => write!(f, "it is too old to have {function}"),
        }
    }
}

pub fn driver() -> Result<DriverApi, Unusable> {
    DriverApi::load(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }.as_ref())
}

/// Loads NVRTC of the given major version, and also returns its path.
pub fn nvrtc(major: i32) -> Result<(NvrtcApi, PathBuf), String> {
    let [file, companion] = match cfg!(windows) {
        true => [format!("nvrtc64_{major}0_0.dll"), format!("nvrtc-builtins64_{major}")],
        false => [format!("libnvrtc.so.{major}"), format!("libnvrtc-builtins.so.{major}")],
    };
    search::find(&Wanted { file, companion }, NvrtcApi::load)
}

/// Loads the newest compatible cuBLAS, and also returns its major version and its path.
pub fn blas(driver: Version, capability: Capability) -> Result<(BlasApi, i32, PathBuf)> {
    let mut reasons = Vec::new();
    for major in driver.majors().filter(|&major| major < 13 || capability >= FIRST_OF_CUDA_13) {
        let [file, companion] = ["cublas", "cublasLt"].map(|name| match cfg!(windows) {
            true => format!("{name}64_{major}.dll"),
            false => format!("lib{name}.so.{major}"),
        });
        match search::find(&Wanted { file, companion }, BlasApi::load) {
            Ok((api, path)) => return Ok((api, major, path)),
            Err(reason) => reasons.push(format!("version {major}: {reason}")),
        }
    }
    Err(none_suits("cuBLAS", driver, capability, &reasons))
}

pub fn none_suits(
    library: &str,
    driver: Version,
    capability: Capability,
    reasons: &[String],
) -> Error {
    error!(
        Device,
        "no {library} suits sm_{capability} and a driver for CUDA {driver} ({}): install NVIDIA's wheel or toolkit. {}",
        reasons.join("; "),
        search::places()
    )
}

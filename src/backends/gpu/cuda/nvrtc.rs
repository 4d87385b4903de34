//! Compiles kernel source with NVRTC into a cubin or PTX that the driver can load.
#![allow(unsafe_code)]

use std::{ffi::CString, fmt, path::PathBuf, ptr};

use super::{
    api::{NvrtcApi, RawProgram, SUCCESS, Status},
    disk::Disk,
    libraries::{self, Capability, Version},
};
use crate::base::{Result, ensure, error};

/// FMA contraction is off, so that each operation is rounded separately, as on every other device.
const OPTIONS: [&str; 3] = ["--fmad=false", "--std=c++17", "-w"];

pub struct Compiler {
    api: NvrtcApi,
    pub path: PathBuf,
    pub version: Version,
    target: Target,
    disk: Option<Disk>,
}

#[derive(Clone, Copy)]
enum Target {
    /// Machine code. It loads in any driver of NVRTC's major version, on this architecture and its later minor
    /// versions.
    Cubin(Capability),
    /// PTX, which the driver compiles for any later architecture, unless the driver is older than NVRTC.
    Ptx(Capability),
}

/// A complete cubin, or NUL-terminated PTX.
pub struct Image(Vec<u8>);

impl Image {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Compiler {
    /// Chooses the newest NVRTC that can produce a cubin for the device, or else the newest that can produce PTX.
    pub fn choose(driver: Version, device: Capability) -> Result<Compiler> {
        let (mut reasons, mut second_best) = (Vec::new(), None);
        for major in driver.majors() {
            match Compiler::new(major, driver, device) {
                Ok(best @ Compiler { target: Target::Cubin(_), .. }) => return Ok(best),
                Ok(compiler) => second_best = second_best.or(Some(compiler)),
                Err(reason) => reasons.push(format!("version {major}: {reason}")),
            }
        }
        second_best.ok_or_else(|| libraries::none_suits("NVRTC", driver, device, &reasons))
    }

    fn new(major: i32, driver: Version, device: Capability) -> Result<Compiler, String> {
        let (api, path) = libraries::nvrtc(major)?;
        let (mut version, mut count) = (Version(0, 0), 0);
        // SAFETY: the list has the length that NVRTC has just reported. If that query fails, the list is empty.
        let known = unsafe {
            (api.nvrtcVersion)(&mut version.0, &mut version.1);
            (api.nvrtcGetNumSupportedArchs)(&mut count);
            let mut known = vec![0; count as usize];
            (api.nvrtcGetSupportedArchs)(known.as_mut_ptr());
            known
        };
        let cubin = [device, device / 10 * 10].into_iter().find(|it| known.contains(it));
        let target = match (cubin, known.into_iter().filter(|&it| it < device).max()) {
            (Some(capability), _) => Target::Cubin(capability),
            (_, Some(capability)) if version <= driver => Target::Ptx(capability),
            (_, Some(_)) => {
                return Err("it predates the GPU, and its PTX needs a newer driver".into());
            }
            (_, None) => return Err("it no longer supports this GPU".into()),
        };
        Ok(Compiler { api, path, version, target, disk: Disk::of_user() })
    }

    /// The oldest architecture that the compiled code runs on.
    pub fn capability(&self) -> Capability {
        let (Target::Cubin(capability) | Target::Ptx(capability)) = self.target;
        capability
    }

    fn key(&self, source: &str) -> String {
        format!("// {self}, {OPTIONS:?}\n{source}")
    }

    /// Looks up the compiled image of `source` in the disk cache.
    pub fn stored(&self, source: &str) -> Option<Image> {
        self.disk.as_ref()?.read(&self.key(source)).map(Image)
    }

    pub fn compile(&self, source: &str) -> Result<Image> {
        if let Some(image) = self.stored(source) {
            return Ok(image);
        }
        let image = self.compile_anew(source)?;
        if let Some(disk) = &self.disk {
            // Ignore errors: if the cache cannot be written, the only cost is compiling again.
            let _ = disk.write(&self.key(source), &image);
        }
        Ok(Image(image))
    }

    fn compile_anew(&self, source: &str) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).map_err(|error| error!(Device, "{error}"));
        let (api, target) = (&self.api, format!("--gpu-architecture={}", self.target));
        let options =
            OPTIONS.into_iter().chain([&*target]).map(text).collect::<Result<Vec<_>>>()?;
        let pointers = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        let (source, mut raw, none) = (text(source)?, RawProgram::default(), ptr::null());
        // SAFETY: all strings end in NUL, and the counts match the lengths of the arrays.
        let (program, status) = unsafe {
            let status = (api.nvrtcCreateProgram)(
                &mut raw,
                source.as_ptr(),
                c"kernel".as_ptr(),
                0,
                none,
                none,
            );
            ensure!(status == SUCCESS, Device, "NVRTC failed with error {status}");
            let status = (api.nvrtcCompileProgram)(raw, pointers.len() as i32, pointers.as_ptr());
            (Program { api, raw }, status)
        };
        match (status, self.target) {
            (SUCCESS, Target::Cubin(_)) => program.read(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
            (SUCCESS, Target::Ptx(_)) => program.read(api.nvrtcGetPTXSize, api.nvrtcGetPTX),
            _ => {
                let log = program.read(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)?;
                let log = String::from_utf8_lossy(&log);
                let log = log.trim_end_matches(['\0', '\n']);
                Err(error!(Device, "a kernel does not compile with {self} (error {status}): {log}"))
            }
        }
    }
}

impl fmt::Display for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "NVRTC {} for {}", self.version, self.target)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Target::Cubin(capability) => write!(f, "sm_{capability}"),
            Target::Ptx(capability) => write!(f, "compute_{capability}"),
        }
    }
}

struct Program<'a> {
    api: &'a NvrtcApi,
    raw: RawProgram,
}

impl Program<'_> {
    fn read(
        &self,
        measure: unsafe extern "C" fn(RawProgram, &mut usize) -> Status,
        fetch: unsafe extern "C" fn(RawProgram, *mut u8) -> Status,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is alive.
        let measured = unsafe { measure(self.raw, &mut len) };
        let mut bytes = vec![0u8; len];
        // SAFETY: `bytes` has the size that was just measured.
        let is_read =
            measured == SUCCESS && unsafe { fetch(self.raw, bytes.as_mut_ptr()) } == SUCCESS;
        ensure!(is_read, Device, "NVRTC's output cannot be read");
        Ok(bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: this owns the program.
        unsafe { (self.api.nvrtcDestroyProgram)(&mut self.raw) };
    }
}

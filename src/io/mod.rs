//! Reads and writes NumPy's `.npy` and `.npz` files, safetensors and GGUF, and reads PyTorch's `.pt` files. Needs the
//! feature `io`, which is on by default.
//!
//! ```
//! # use blobmath::*;
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("model.safetensors");
//! let w = Blob::from_vec([2, 3], vec![1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! io::save_safetensors(&path, [("w", w.view()), ("transposed", w.t())])?;
//!
//! let blobs = io::load_safetensors(&path)?;
//! assert_eq!(blobs["transposed"].as_slice::<f32>()?, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
//! # Ok::<(), Error>(())
//! ```
//!
//! An [`Archive`] lists the arrays in a file, and loads them individually.
//!
//! Loading returns row-major blobs on the host, whatever order the file has, and needs little memory beyond the blobs
//! themselves. Saving writes any view in its logical order. It replaces the file atomically, so the old file stays
//! intact if the save fails or the process is killed.
//!
//! # Errors
//!
//! Each error names the file and the cause.
//!
//! | kind | for |
//! |---|---|
//! | `Io` | a file that cannot be opened, read or written |
//! | `Format` | a file that is cut short, inconsistent, over a limit on headers or of another format, such as a Git LFS pointer |
//! | `Unsupported` | pickled objects other than tensors and plain containers, structured arrays, dtypes that a blob cannot have, and block types that have no [`Encoding`](crate::Encoding) |
//! | `Shape` | a rank above 32, or a size that overflows |
//! | `Argument` | a name that is absent, given twice, or that the format cannot hold; a save that would be over a limit on headers |
//! | `OutOfMemory` | data or a header beyond the system's memory or the context's limit |

mod archive;
mod container;
mod elements;
mod entries;
mod fp8;
mod gguf;
mod json;
mod limits;
mod npy;
mod npy_header;
mod npz;
mod quiet;
mod reading;
mod safetensors;
mod safetensors_header;
mod shards;
mod torch;
mod value;
mod writing;
mod zip_directory;

pub use self::{
    archive::Archive,
    gguf::GgufWriter,
    npy::{load_npy, save_npy},
    npz::{load_npz, save_npz},
    safetensors::{load_safetensors, save_safetensors, save_safetensors_with_metadata},
    value::Value,
};

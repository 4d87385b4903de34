//! Neural network layers, as in `torch.nn`, and the [`Parameters`] trait, which lists a model's parameters.
//!
//! A model is a struct of layers and blobs. Its forward pass is a function that takes an expression and returns an
//! expression. The parameters have the same layouts, names and initial distributions as in PyTorch.
//!
//! ```
//! use blobmath::{nn::*, optim::Optimizer, *};
//!
//! struct Mlp {
//!     hidden: Linear,
//!     out: Linear,
//! }
//! parameters!(Mlp { hidden, out });
//!
//! impl Mlp {
//!     fn forward<'a>(&'a self, x: Expr<'a>) -> Expr<'a> {
//!         self.out.forward(self.hidden.forward(x).relu())
//!     }
//! }
//!
//! let x = Blob::from_vec([4, 2], vec![0.0f32, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0])?;
//! let mut model = Mlp { hidden: Linear::new(2, 32)?, out: Linear::new(32, 2)? };
//! let mut adam = Optimizer::adam(&model, 0.01)?;
//! for _ in 0..200 {
//!     adam.step(&mut model, |model| model.forward(x.expr()).cross_entropy(1, &[0, 1, 1, 0]))?;
//! }
//! assert_eq!(model.forward(x.expr()).argmax(1).eval()?.to_vec::<i64>()?, [0, 1, 1, 0]);
//! # Ok::<(), Error>(())
//! ```

mod attention;
mod checks;
mod conv;
pub mod init;
mod kv_cache;
mod layers;
mod loading;
mod module;
mod name;
mod norms;
mod parameters;
mod prepare;
mod recurrent;
mod sequences;

pub use attention::{MultiheadAttention, Rotary};
pub use conv::Conv;
pub use kv_cache::{KvCache, KvSequence, KvStep};
pub use layers::{Dropout, Embedding, Linear};
#[cfg(feature = "io")]
pub use loading::Unmatched;
pub use module::{Lambda, Module};
pub use name::Name;
pub use norms::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use parameters::Parameters;
pub use recurrent::{Gru, Lstm, Rnn};
pub use sequences::{Layers, Sequences};

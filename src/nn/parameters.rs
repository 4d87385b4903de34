//! What has parameters, and the macro that says so of a struct.

#[cfg(feature = "io")]
use std::path::Path;

use super::{
    Name,
    checks::require_float,
    loading::{self, Entry, Match},
    prepare,
};
use crate::{Blob, DType, Encoding, Precision, Result};

/// A model or a part of one: named blobs in a fixed order. [`parameters!`](crate::parameters)
/// implements it for a struct.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let layers = vec![Linear::new(2, 3)?, Linear::without_bias(3, 1)?];
/// let names: Vec<String> = layers.named().into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["0.weight", "0.bias", "1.weight"]);
/// # Ok::<(), Error>(())
/// ```
pub trait Parameters {
    /// Shows each parameter to `see`, with its name after `name`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let mut count = 0;
    /// Linear::new(2, 3)?.visit(&Name::default(), &mut |_, blob| count += blob.len());
    /// assert_eq!(count, 9);
    /// # Ok::<(), Error>(())
    /// ```
    fn visit<'s>(&'s self, name: &Name, see: &mut dyn FnMut(&Name, &'s Blob));

    /// As [`Parameters::visit`], and in the same order.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let (mut layer, mut blobs) = (Linear::new(2, 3)?, Vec::new());
    /// layer.visit_mut(&Name::default(), &mut |_, blob| blobs.push(blob));
    /// blobs.into_iter().try_for_each(|blob| assign(blob, 0))?;
    /// assert_eq!(layer.weight.sum(..).item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    fn visit_mut<'s>(&'s mut self, name: &Name, see: &mut dyn FnMut(&Name, &'s mut Blob));

    /// Tells every part whether it trains, as it does at first. [`Dropout`](super::Dropout) heeds it.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let mut dropout = Dropout::new(0.9)?;
    /// dropout.set_training(false);
    /// assert_eq!(dropout.forward(&[1.0; 8]).sum(..).item()?, 8.0);
    /// # Ok::<(), Error>(())
    /// ```
    fn set_training(&mut self, is_training: bool) {
        let _ = is_training;
    }

    /// Each parameter after its name.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(LayerNorm::new(4)?.named()[1].0, "bias");
    /// # Ok::<(), Error>(())
    /// ```
    fn named(&self) -> Vec<(String, &Blob)> {
        let mut all = Vec::new();
        self.visit(&Name::default(), &mut |name, blob| all.push((name.to_string(), blob)));
        all
    }

    /// As [`Parameters::named`], to change them.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let mut layer = Linear::new(2, 3)?;
    /// for (name, blob) in layer.named_mut() {
    ///     if name.ends_with("weight") { sample_gaussian(0, 0.02, blob)? } else { assign(blob, 0)? }
    /// }
    /// assert_eq!(layer.forward(&[0.0f32; 2]).sum(..).item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    fn named_mut(&mut self) -> Vec<(String, &mut Blob)> {
        let mut all = Vec::new();
        self.visit_mut(&Name::default(), &mut |name, blob| all.push((name.to_string(), blob)));
        all
    }

    /// Tells each layer its path in this model, such as `blocks.7.up`, so that its errors start with that. Making an
    /// optimiser, loading, `set_dtype` and `prepare` do this by themselves.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let model = [Linear::new(2, 3)?, Linear::new(4, 1)?];
    /// model.name_layers();
    /// let error = model.forward(Expr::from(&[1.0f32, 2.0])).eval().unwrap_err();
    /// assert!(error.to_string().contains("1: Linear::forward"));
    /// # Ok::<(), Error>(())
    /// ```
    fn name_layers(&self) {
        self.visit(&Name::default(), &mut |name, blob| blob.note_name(&name.to_string()));
    }

    /// Converts the float parameters to this float dtype. Layers start as `F32`, and running statistics
    /// stay `F32` beside 16-bit weights. A value that would overflow is an error, which changes nothing.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let mut layer = Linear::new(2, 3)?;
    /// layer.set_dtype(DType::BF16)?;
    /// assert_eq!(layer.weight.dtype(), DType::BF16);
    /// # Ok::<(), Error>(())
    /// ```
    fn set_dtype(&mut self, dtype: DType) -> Result<()> {
        let mut all = Vec::new();
        self.visit_mut(&Name::default(), &mut |name, blob| {
            all.push((name.to_string(), name.is_statistic(), blob))
        });
        let converted =
            require_float("the dtype", dtype).and_then(|()| loading::set_dtype(all, dtype));
        self.name_layers();
        converted.map_err(|error| error.during("set_dtype"))
    }

    /// Makes the model ready to serve in this precision, on the calling thread's device: it stops training,
    /// and its weights are packed for products.
    ///
    /// The weights of `Linear`, `Conv`, `Embedding` and `MultiheadAttention` are rounded, and their originals
    /// dropped, where the device has that arithmetic. They are then frozen, and `load` rounds what it puts into them.
    /// Weights that are prepared already stay as they are, so prepare a layer first to keep it wider.
    /// Attention follows the [context's precision](crate::ContextBuilder::precision).
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let (mut layer, x) = (Linear::new(256, 10)?, Blob::full([4, 256], 0.1f32)?);
    /// let exact = layer.forward(&x).eval()?;
    /// layer.prepare(Precision::Int8)?;
    /// assert!((layer.forward(&x) - &exact).abs().max(..).item()? < 0.01);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Argument` for a weight that is not finite. The model is then unchanged.
    fn prepare(&mut self, precision: Precision) -> Result<()> {
        prepare::in_precision(self, precision).map_err(|error| error.during("prepare"))
    }

    /// As [`Parameters::prepare`], with the weights in this encoding on any device.
    ///
    /// Rows that its blocks do not divide get `Q8_0`, or else stay floats. Convolutions take only `BF16` and `I8`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let mut table = Embedding::new(100, 256)?;
    /// table.quantize(Encoding::Q4_K)?;
    /// assert_eq!(table.forward(&[7, 99]).eval()?.shape(), [2, 256]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Quantized::new`](crate::Quantized::new). The model is then unchanged.
    fn quantize(&mut self, encoding: Encoding) -> Result<()> {
        prepare::in_encoding(self, encoding).map_err(|error| error.during("quantize"))
    }

    /// Sets each parameter from the entry of its name. Floats are converted to the parameter's dtype.
    /// If entries are missing, extra, misshapen or too large for that dtype, the error lists them all, and nothing is changed.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let (trained, mut copy) = (Linear::new(2, 3)?, Linear::new(2, 3)?);
    /// copy.load_from(trained.named())?;
    /// let error = Linear::without_bias(2, 3)?.load_from(trained.named()).unwrap_err();
    /// assert!(error.to_string().contains("bias is extra"));
    /// # Ok::<(), Error>(())
    /// ```
    fn load_from(
        &mut self,
        entries: impl IntoIterator<Item = (impl AsRef<str>, impl crate::AsView)>,
    ) -> Result<()>
    where
        Self: Sized,
    {
        let entries = Vec::from_iter(entries);
        let views = entries
            .iter()
            .map(|(name, blob)| (name.as_ref().into(), Entry::Borrowed(blob.as_view())));
        loading::load(self, views.collect(), Match::All)
            .map(drop)
            .map_err(|error| error.during("load_from"))
    }

    /// Writes a safetensors file, which PyTorch loads as a state dict. An optimiser whose gradients wait for
    /// an update is refused, since the file would lack them.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("layer.safetensors");
    /// Linear::new(2, 3)?.save(&path)?;
    /// assert_eq!(io::load_safetensors(&path)?["weight"].shape().dims()?, [3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[cfg(feature = "io")]
    fn save(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        let mut is_in_mid_step = false;
        self.visit(&Name::default(), &mut |name, _| is_in_mid_step |= name.is_in_mid_step());
        crate::base::ensure!(
            !is_in_mid_step,
            Argument,
            "save: the optimiser holds gradients that the file would lack: call `update` or `zero_grad` first"
        );
        crate::io::save_safetensors(path, self.named())
    }

    /// [`Parameters::load_from`] any file that [`Archive`](crate::io::Archive) opens. Prepared matrices are read
    /// a few rows at a time, straight into their encoding. Layers draw their first weights only when those are read, so
    /// loading into a new model takes little more memory than the model's size.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("layer.safetensors");
    /// Linear::new(2, 3)?.save(&path)?;
    /// Linear::new(2, 3)?.load(&path)?;
    /// assert!(Linear::new(3, 2)?.load(&path).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    #[cfg(feature = "io")]
    fn load(&mut self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        loading::load_file(self, path.as_ref(), &|name| Some(name.into()), Match::All).map(drop)
    }

    /// As [`Parameters::load`], where `rename` gives the parameter for each name in the file, or `None` to leave that
    /// entry unread.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("model.safetensors");
    /// [Linear::new(2, 3)?, Linear::new(3, 1)?].save(&path)?;
    /// Linear::new(3, 1)?.load_renamed(&path, |name| name.strip_prefix("1.").map(String::from))?;
    /// # Ok::<(), Error>(())
    /// ```
    #[cfg(feature = "io")]
    fn load_renamed(
        &mut self,
        path: impl AsRef<Path>,
        rename: impl Fn(&str) -> Option<String>,
    ) -> Result<()>
    where
        Self: Sized,
    {
        loading::load_file(self, path.as_ref(), &rename, Match::All).map(drop)
    }

    /// As [`Parameters::load_renamed`], but it returns the names that are missing or extra, as PyTorch's `strict=False`
    /// does. Parameters that are missing keep their values. It is an error if no entry matches at all.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("model.safetensors");
    /// [Linear::new(2, 3)?, Linear::new(3, 1000)?].save(&path)?;
    /// let mut model = [Linear::new(2, 3)?, Linear::new(3, 10)?];
    /// let unmatched = model.load_partly(&path, |name| (!name.starts_with("1.")).then(|| name.into()))?;
    /// assert_eq!(unmatched.missing, ["1.weight", "1.bias"]);
    /// # Ok::<(), Error>(())
    /// ```
    #[cfg(feature = "io")]
    fn load_partly(
        &mut self,
        path: impl AsRef<Path>,
        rename: impl Fn(&str) -> Option<String>,
    ) -> Result<super::Unmatched>
    where
        Self: Sized,
    {
        loading::load_file(self, path.as_ref(), &rename, Match::Some)
    }
}

/// Implements [`nn::Parameters`](crate::nn::Parameters) for a struct, from the fields that have it.
///
/// Blobs, layers, `Vec`s, slices, arrays, tuples, `Option`s, `Box`es, `&mut`s and such structs do. So that none is forgotten,
/// a list that leaves out fields must end in `..`.
///
/// ```
/// use blobmath::{nn::*, *};
///
/// struct Block {
///     layers: Vec<Linear>,
///     gain: Option<Blob>,
///     heads: usize,
/// }
/// parameters!(Block { layers, gain, .. });
///
/// struct Twice<T>(T, T);
/// parameters!(impl[T: Parameters] Twice<T> { 0, 1 });
///
/// let block = || Ok(Block { layers: vec![Linear::new(2, 2)?], gain: None, heads: 4 });
/// assert_eq!(Twice(block()?, block()?).named()[3].0, "1.layers.0.bias");
/// # Ok::<(), Error>(())
/// ```
#[macro_export]
macro_rules! parameters {
    (@[$($generics:tt)*] $Type:ty [$($field:tt)*] {}, $($rest:tt)?) => {
        impl<$($generics)*> $crate::nn::Parameters for $Type {
            fn visit<'s>(
                &'s self,
                name: &$crate::nn::Name,
                see: &mut dyn FnMut(&$crate::nn::Name, &'s $crate::Blob),
            ) {
                let Self { $($field: _,)* $($rest)? } = self;
                $($crate::nn::Parameters::visit(&self.$field, &name.then(&$crate::parameters!(@name $field)), see);)*
            }

            fn visit_mut<'s>(
                &'s mut self,
                name: &$crate::nn::Name,
                see: &mut dyn FnMut(&$crate::nn::Name, &'s mut $crate::Blob),
            ) {
                $($crate::nn::Parameters::visit_mut(&mut self.$field, &name.then(&$crate::parameters!(@name $field)), see);)*
            }

            fn set_training(&mut self, is_training: bool) {
                $($crate::nn::Parameters::set_training(&mut self.$field, is_training);)*
            }
        }
    };
    (@name $field:tt) => { stringify!($field).trim_start_matches("r#") };
    (@$generics:tt $Type:ty [$($seen:tt)*] { .. }) => {
        $crate::parameters!(@$generics $Type [$($seen)*] {}, ..);
    };
    (@$generics:tt $Type:ty [$($seen:tt)*] {}) => {
        $crate::parameters!(@$generics $Type [$($seen)*] {},);
    };
    (@$generics:tt $Type:ty [$($seen:tt)*] { $field:tt $(, $($others:tt)*)? }) => {
        $crate::parameters!(@$generics $Type [$($seen)* $field] { $($($others)*)? });
    };
    (impl $generics:tt $Type:ty { $($fields:tt)* }) => {
        $crate::parameters!(@$generics $Type [] { $($fields)* });
    };
    ($Type:ty { $($fields:tt)* }) => {
        $crate::parameters!(@[] $Type [] { $($fields)* });
    };
}

impl Parameters for Blob {
    fn visit<'s>(&'s self, name: &Name, see: &mut dyn FnMut(&Name, &'s Blob)) {
        see(name, self)
    }

    fn visit_mut<'s>(&'s mut self, name: &Name, see: &mut dyn FnMut(&Name, &'s mut Blob)) {
        see(name, self)
    }
}

macro_rules! containers {
    ($([$($generics:tt)*] $Type:ty, |$this:ident| $parts:expr, $parts_mut:expr, $is_numbered:literal;)*) => {$(
        impl<$($generics)*> Parameters for $Type {
            fn visit<'s>(&'s self, name: &Name, see: &mut dyn FnMut(&Name, &'s Blob)) {
                let $this = self;
                for (index, part) in $parts.enumerate() {
                    T::visit(part, &if $is_numbered { name.then(&index) } else { *name }, see);
                }
            }

            fn visit_mut<'s>(&'s mut self, name: &Name, see: &mut dyn FnMut(&Name, &'s mut Blob)) {
                let $this = self;
                for (index, part) in $parts_mut.enumerate() {
                    T::visit_mut(part, &if $is_numbered { name.then(&index) } else { *name }, see);
                }
            }

            fn set_training(&mut self, is_training: bool) {
                let $this = self;
                $parts_mut.for_each(|part| T::set_training(part, is_training));
            }
        }
    )*};
}

containers! {
    [T: Parameters] Vec<T>, |it| it.iter(), it.iter_mut(), true;
    [T: Parameters, const N: usize] [T; N], |it| it.iter(), it.iter_mut(), true;
    [T: Parameters] [T], |it| it.iter(), it.iter_mut(), true;
    [T: Parameters + ?Sized] &mut T, |it| std::iter::once(&**it), std::iter::once(&mut **it), false;
    [T: Parameters] Option<T>, |it| it.iter(), it.iter_mut(), false;
    [T: Parameters + ?Sized] Box<T>, |it| std::iter::once(&**it), std::iter::once(&mut **it), false;
}

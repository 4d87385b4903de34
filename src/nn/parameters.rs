//! The `Parameters` trait, and the `parameters!` macro that implements it for a struct.

#[cfg(feature = "io")]
use std::path::Path;

use super::{
    Name,
    loading::{self, Entry, Match},
    prepare,
};
use crate::{Blob, DType, Encoding, Precision, Result};

/// A model, or a part of one, that lists its named blobs in a fixed order. It provides the parameter handling of
/// PyTorch's `nn.Module`. The [`parameters!`](crate::parameters) macro implements it for a struct.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let layers = vec![Linear::new(2, 3)?, Linear::without_bias(3, 1)?];
/// let names: Vec<String> = layers.named().into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["0.weight", "0.bias", "1.weight"]);
/// # Ok::<(), Error>(())
/// ```
pub trait Parameters {
    /// Calls `see` with each parameter and its name. `name` is the prefix of those names.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let mut count = 0;
    /// Linear::new(2, 3)?.visit(&Name::default(), &mut |_, blob| count += blob.len());
    /// assert_eq!(count, 9);
    /// # Ok::<(), Error>(())
    /// ```
    fn visit<'s>(&'s self, name: &Name, see: &mut dyn FnMut(&Name, &'s Blob));

    /// Like [`Parameters::visit`], with mutable access. It must visit the parameters in the same order.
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

    /// Switches every layer between training and evaluation mode, like PyTorch's `train(mode)`. Layers start in
    /// training mode. The mode affects [`Dropout`](super::Dropout) and [`BatchNorm`](super::BatchNorm).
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

    /// Returns each parameter with its name, like PyTorch's `state_dict`.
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

    /// Like [`Parameters::named`], with mutable access.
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

    /// Records each layer's path in this model, such as `blocks.7.up`, so that the layer's errors start with that path.
    /// Creating an optimiser, loading, `set_dtype` and `prepare` all call this for you.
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

    /// Converts the float parameters to the float type `dtype`, like PyTorch's `to(dtype)`. Layers start as `F32`.
    /// Running statistics stay `F32` when the weights become 16-bit floats. If a value would overflow, it returns an
    /// error and changes nothing.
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
            dtype.require_float("the dtype").and_then(|()| loading::set_dtype(all, dtype));
        self.name_layers();
        converted.map_err(|error| error.during("set_dtype"))
    }

    /// Prepares the model for inference in `precision` on the calling thread's device. It switches to evaluation mode,
    /// and packs the weights for matrix products.
    ///
    /// If the device has arithmetic in that precision, the weights of `Linear`, `Conv`, `Embedding` and
    /// `MultiheadAttention` are rounded to it, and the originals are dropped. These weights are then frozen, and `load`
    /// rounds the values that it loads into them. Weights that are already prepared do not change, so to keep one layer
    /// in a higher precision, prepare that layer first. Attention itself uses the [context's
    /// precision](crate::ContextBuilder::precision).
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
    /// `Argument` if a weight is not finite. The model is then unchanged.
    fn prepare(&mut self, precision: Precision) -> Result<()> {
        prepare::in_precision(self, precision).map_err(|error| error.during("prepare"))
    }

    /// Like [`Parameters::prepare`], but stores the weights in `encoding`, on any device.
    ///
    /// If the encoding's block size does not divide a weight's row length, that weight falls back to `Q8_0`. If `Q8_0`
    /// does not fit either, the weight stays in floats. Convolutions support only `BF16` and `I8`.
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

    /// Sets each parameter from the entry with the same name, like PyTorch's `load_state_dict`. Floats are converted to
    /// the parameter's dtype. If entries are missing, are extra, have the wrong shape or overflow that dtype, the error
    /// lists them all, and nothing is changed.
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

    /// Saves the parameters as a safetensors file, which PyTorch can load as a state dict. Saving an optimiser that has
    /// pending gradients is an error, because the file would not contain them.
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
            "save: the optimiser has pending gradients, which cannot be saved: call `update` or `zero_grad` first"
        );
        crate::io::save_safetensors(path, self.named())
    }

    /// Like [`Parameters::load_from`], but reads the entries from any file that [`Archive`](crate::io::Archive) can
    /// open. Prepared matrices are read a few rows at a time, straight into their encoding. Layers sample their initial
    /// weights lazily, on first read, so loading into a new model needs little more memory than the model's size.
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

    /// Like [`Parameters::load`], but `rename` maps each name in the file to a parameter's name, or to `None` to skip
    /// that entry.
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

    /// Like [`Parameters::load_renamed`], but returns the missing and extra names instead of failing, as PyTorch's
    /// `strict=False` does. A parameter without an entry keeps its value. It is an error if no entry matches at all.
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

/// Implements [`nn::Parameters`](crate::nn::Parameters) for a struct, given the list of its fields that hold
/// parameters.
///
/// Each listed field must implement `Parameters`. Blobs, layers and structs that use this macro do, and so do `Vec`s,
/// slices, arrays, tuples, `Option`s, `Box`es and `&mut`s of them. A list that leaves out fields must end in `..`, so
/// that no field is forgotten by accident.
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

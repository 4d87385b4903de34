//! The `Module` trait, for composing layers in sequence.

use super::{
    BatchNorm, Conv, Dropout, Embedding, GroupNorm, LayerNorm, Linear, Name, Parameters, RmsNorm,
};
use crate::{Blob, Expr};

/// A layer with one input and one output. A tuple, an array or a `Vec` of modules is a module too, like PyTorch's
/// `nn.Sequential`: it runs its elements in order, and names them by their positions. For a list that is built at run
/// time, use `Vec<Box<dyn Module>>`.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let model = (Linear::new(4, 16)?, Lambda(|x| x.relu()), Dropout::new(0.1)?, Linear::new(16, 2)?);
/// assert_eq!(model.forward(Blob::zeros([8, 4], DType::F32)?.into()).shape()?, [8, 2]);
/// assert_eq!(model.named()[2].0, "3.weight");
/// # Ok::<(), Error>(())
/// ```
pub trait Module: Parameters {
    /// Applies the layer to `x`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// struct Residual<M>(M);
    /// parameters!(impl[M: Parameters] Residual<M> { 0 });
    ///
    /// impl<M: Module> Module for Residual<M> {
    ///     fn forward<'a>(&'a self, x: Expr<'a>) -> Expr<'a> {
    ///         &x + self.0.forward(x.clone())
    ///     }
    /// }
    /// assert_eq!(Residual(Lambda(|x| x * 2)).forward(1.into()).item()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    fn forward<'a>(&'a self, x: Expr<'a>) -> Expr<'a>;
}

/// Wraps a function, such as an activation or a pooling, as a layer without parameters.
///
/// ```
/// # use blobmath::{nn::*, *};
/// assert_eq!(Lambda(|x| x.relu()).forward((-1.0).into()).item()?, 0.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Lambda(pub for<'a> fn(Expr<'a>) -> Expr<'a>);

impl Parameters for Lambda {
    fn visit<'s>(&'s self, _: &Name, _: &mut dyn FnMut(&Name, &'s Blob)) {}

    fn visit_mut<'s>(&'s mut self, _: &Name, _: &mut dyn FnMut(&Name, &'s mut Blob)) {}
}

macro_rules! modules {
    ($([$($generics:tt)*] $($Type:ty),+ => |$this:ident, $x:ident| $forward:expr;)*) => {$(
        modules!(@ [$($generics)*] [$($Type),+] $this $x $forward);
    )*};
    (@ $generics:tt [$($Type:ty),+] $this:ident $x:ident $forward:expr) => {
        $(modules!(@@ $generics $Type, $this $x $forward);)+
    };
    (@@ [$($generics:tt)*] $Type:ty, $this:ident $x:ident $forward:expr) => {
        impl<$($generics)*> Module for $Type {
            fn forward<'a>(&'a self, $x: Expr<'a>) -> Expr<'a> {
                let $this = self;
                $forward
            }
        }
    };
}

modules! {
    [] Linear, Conv, Embedding, Dropout, LayerNorm, RmsNorm, GroupNorm, BatchNorm => |it, x| Self::forward(it, x);
    [] Lambda => |it, x| it.0(x);
    [M: Module + ?Sized] Box<M> => |it, x| M::forward(it, x);
    [M: Module] Vec<M>, [M], Option<M> => |it, x| in_order(it.iter(), x);
    [M: Module, const N: usize] [M; N] => |it, x| in_order(it.iter(), x);
}

#[track_caller]
fn in_order<'a, M: Module + 'a>(layers: impl Iterator<Item = &'a M>, mut x: Expr<'a>) -> Expr<'a> {
    for layer in layers {
        x = layer.forward(x);
    }
    x
}

/// Implements `Parameters` and `Module` for tuples of each length. The brackets hold the fields handled so far, and
/// each recursion adds the next field.
macro_rules! tuples {
    ([$($seen:tt $Seen:ident)*]) => {};
    ([$($seen:tt $Seen:ident)*] $next:tt $Next:ident $($others:tt)*) => {
        tuples!(@ $($seen $Seen)* $next $Next);
        tuples!([$($seen $Seen)* $next $Next] $($others)*);
    };
    (@ $($field:tt $Part:ident)*) => {
        impl<$($Part: Parameters),*> Parameters for ($($Part,)*) {
            fn visit<'s>(&'s self, name: &Name, see: &mut dyn FnMut(&Name, &'s Blob)) {
                $(self.$field.visit(&name.then(&$field), see);)*
            }

            fn visit_mut<'s>(&'s mut self, name: &Name, see: &mut dyn FnMut(&Name, &'s mut Blob)) {
                $(self.$field.visit_mut(&name.then(&$field), see);)*
            }

            fn set_training(&mut self, is_training: bool) {
                $(self.$field.set_training(is_training);)*
            }
        }

        impl<$($Part: Module),*> Module for ($($Part,)*) {
            fn forward<'a>(&'a self, x: Expr<'a>) -> Expr<'a> {
                $(let x = self.$field.forward(x);)*
                x
            }
        }
    };
}

tuples!([] 0 A 1 B 2 C 3 D 4 E 5 F 6 G 7 H 8 I 9 J 10 K 11 L);

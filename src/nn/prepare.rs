//! Packs and quantises a model's weights for inference. This implements `Parameters::prepare` and
//! `Parameters::quantize`.

use super::{Name, Parameters};
use crate::{Blob, DType, Encoding, Precision, Quantized, Result, View, blob::Frozen, current};

/// The smallest K dimension for int8. A matmul with a smaller K gains no speed from int8, and averages out less of the
/// rounding error.
const MIN_INT8_K: usize = 64;

/// Implements [`Parameters`] for a layer whose first field is a weight that may be packed. The optional `$is_packable`
/// closure decides that for each layer. A field after a semicolon has no parameters, but receives `set_training`.
macro_rules! packable {
    ($Layer:ident { $weight:ident $(, $other:ident)* } $(if $is_packable:expr)? $(; $with_mode:ident)?) => {
        impl $crate::nn::Parameters for $Layer {
            fn visit<'s>(&'s self, name: &Name, see: &mut dyn FnMut(&Name, &'s Blob)) {
                see(&name.then(&stringify!($weight)), &self.$weight);
                $(self.$other.visit(&name.then(&stringify!($other)), see);)*
            }

            fn visit_mut<'s>(&'s mut self, name: &Name, see: &mut dyn FnMut(&Name, &'s mut Blob)) {
                let is_packable = true $(&& $is_packable(&*self))?;
                let part = &stringify!($weight);
                see(&if is_packable { name.then_weights(part) } else { name.then(part) }, &mut self.$weight);
                $(self.$other.visit_mut(&name.then(&stringify!($other)), see);)*
            }

            $(fn set_training(&mut self, is_training: bool) {
                self.$with_mode.set_training(is_training);
            })?
        }
    };
}
pub(super) use packable;

pub fn in_precision(model: &mut (impl Parameters + ?Sized), precision: Precision) -> Result<()> {
    // A GPU's fastest matmuls take unpacked floats, and round them on the fly.
    let has_bf16 = precision.allows_bf16() && current::has_bf16_products()?;
    let has_int8 = precision == Precision::Int8 && current::is_on_host()?;
    pack(model, Some(precision), &|shape| {
        let has_large_k = shape[1..].iter().product::<usize>() >= MIN_INT8_K;
        let choices = [(Encoding::I8, has_int8 && has_large_k), (Encoding::BF16, has_bf16)];
        let pays = |encoding: Encoding| match shape {
            [_, _] => fits(encoding, shape),
            _ => encoding.pays_in_convolution([shape[0], shape[1], shape[2..].iter().product()]),
        };
        choices.into_iter().find(|&(it, has_it)| has_it && pays(it)).map(|it| it.0)
    })
}

pub fn in_encoding(model: &mut (impl Parameters + ?Sized), encoding: Encoding) -> Result<()> {
    let fallback = encoding.has_blocks().then_some(Encoding::Q8_0);
    pack(model, None, &|shape| [encoding].into_iter().chain(fallback).find(|&it| fits(it, shape)))
}

fn fits(encoding: Encoding, shape: &[usize]) -> bool {
    match shape {
        &[_, k] => k.is_multiple_of(encoding.block_len()),
        _ => encoding.suits_convolution(shape[1]),
    }
}

/// Packs each weight in the encoding that `choose` returns for its shape. If any weight cannot be encoded, the model is
/// unchanged.
fn pack(
    model: &mut (impl Parameters + ?Sized),
    precision: Option<Precision>,
    choose: &dyn Fn(&[usize]) -> Option<Encoding>,
) -> Result<()> {
    let mut all = Vec::new();
    model.visit_mut(&Name::default(), &mut |name, blob| {
        all.push((name.to_string(), name.packing(), blob))
    });
    all.retain(|(.., blob)| blob.shape().len() >= 2 && blob.dtype().is_float());
    let mut packed = Vec::new();
    for (name, packing, blob) in &all {
        let is_transposed = *packing == Some(true);
        let weights = if is_transposed { blob.t() } else { blob.view() };
        let may_pack = packing.is_some()
            && blob.dtype() != DType::F64
            && blob.shape().len() <= if is_transposed { 2 } else { 4 }
            && !blob.is_empty()
            && weights.frozen(false).is_none();
        let encoding = choose(weights.shape()).filter(|_| may_pack);
        let frozen = encoding.map(|it| frozen(weights, it, precision, blob.dtype())).transpose();
        let mut frozen = frozen.map_err(|error| error.during(name))?;
        frozen.iter_mut().for_each(|blob| blob.set_transposed(is_transposed));
        packed.push(frozen);
    }
    for ((.., blob), packed) in all.into_iter().zip(packed) {
        match packed {
            Some(packed) => *blob = packed,
            None => blob.keep_packed(true),
        }
    }
    model.set_training(false);
    model.name_layers();
    Ok(())
}

/// Returns a blob of `dtype` whose only storage is `weights`, packed in `encoding`.
pub fn frozen(
    weights: View,
    encoding: Encoding,
    precision: Option<Precision>,
    dtype: DType,
) -> Result<Blob> {
    let shape = weights.shape().clone();
    let matrix = match weights.frozen(false).filter(|it| it.matrix.encoding == encoding) {
        Some(same) => same.matrix.clone(),
        None => {
            let size = [shape[0], shape[1..].iter().product()].into();
            let rows = &mut |rows| {
                Ok(crate::Expr::from(weights.reborrow().slice(0, rows)?)
                    .move_axis(1, -1)
                    .flatten(1))
            };
            Quantized::encode(&size, encoding, rows)?.0
        }
    };
    Blob::from_frozen(Frozen { matrix, shape, precision }, dtype)
}

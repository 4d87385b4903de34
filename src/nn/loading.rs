//! Sets parameters from named entries, or converts their dtype: all of them or none.

use std::collections::BTreeMap;

use super::{Name, Parameters, prepare};
use crate::{Blob, DType, Expr, Result, View, base::ensure, eval_all, update_all};

pub fn load(model: &mut dyn Parameters, entries: Vec<(&str, View)>) -> Result<()> {
    let (mut faults, mut by_name) = (Vec::new(), BTreeMap::new());
    for (name, view) in entries {
        faults.extend(by_name.insert(name, view).map(|_| format!("{name} is there twice")));
    }
    // The checks only read the model, since an optimiser drops its gradients when it is visited for writing.
    let (mut values, mut conversions, mut prepared) = (Vec::new(), Vec::new(), Vec::new());
    model.visit(&Name::default(), &mut |name, blob| {
        let (dtype, shape, text) = (blob.dtype(), blob.shape(), name.to_string());
        let converts =
            |from: &View| from.dtype() == dtype || from.dtype().is_float() && dtype.is_float();
        match by_name.remove(text.as_str()) {
            // As in PyTorch, `num_batches_tracked` may be absent, and then keeps its value.
            None if name.is_statistic() && !dtype.is_float() => values.push(None),
            None => faults.push(format!("{text} is missing")),
            Some(view) if view.shape() == shape && converts(&view) => {
                match blob.view().frozen(false) {
                    Some(like) => {
                        let packed =
                            prepare::frozen(view, like.matrix.encoding, like.precision, dtype);
                        prepared.push(
                            packed
                                .map(|it| (values.len(), it))
                                .map_err(|error| error.during(&text)),
                        );
                        values.push(None);
                    }
                    None => {
                        values.push(Some(view.cast(dtype)));
                        conversions.push((text, view, dtype));
                    }
                }
            }
            Some(view) => faults.push(format!(
                "{text} is {} {}, but must be {dtype} {shape}",
                view.dtype(),
                view.shape()
            )),
        }
    });
    faults.extend(by_name.keys().map(|name| format!("{} is extra", name.escape_debug())));
    ensure!(faults.is_empty(), Argument, "the entries do not fit: {}", faults.join("; "));
    refuse_overflow(&conversions)?;
    let prepared = prepared.into_iter().collect::<Result<Vec<_>>>()?;

    let mut blobs = Vec::new();
    model.visit_mut(&Name::default(), &mut |_, blob| blobs.push(blob));
    let pairs =
        blobs.iter_mut().zip(values).filter_map(|(blob, value)| Some((&mut **blob, value?)));
    let (plain, values): (Vec<_>, Vec<_>) = pairs.unzip();
    update_all(plain, |_| values)?;
    prepared.into_iter().for_each(|(position, packed)| *blobs[position] = packed);
    Ok(())
}

/// All entries of a file. Those for prepared matrices come in their encoding.
#[cfg(feature = "io")]
pub fn read(
    model: &dyn Parameters,
    archive: &crate::io::Archive,
) -> Result<BTreeMap<String, Blob>> {
    let mut prepared = BTreeMap::new();
    for (name, blob) in model.named() {
        let is_alike =
            blob.shape().len() == 2 && archive.shape(&name).is_ok_and(|it| it == *blob.shape());
        prepared.extend(blob.view().frozen(false).filter(|_| is_alike).map(|like| (name, like)));
    }
    if prepared.is_empty() {
        return archive.load_all();
    }
    let read = |name: &str| match prepared.get(name) {
        Some(like) => {
            let matrix = archive.load_quantized(name, like.matrix.encoding)?.0;
            Blob::from_frozen(
                crate::blob::Frozen { matrix, shape: like.shape.clone(), precision: None },
                DType::F32,
            )
        }
        None => archive.load(name),
    };
    archive.names().map(|name| Ok((name.to_owned(), read(name)?))).collect()
}

/// Running statistics are never narrower than `f32`, as their small changes would be rounded away.
pub fn set_dtype(parameters: Vec<(String, bool, &mut Blob)>, dtype: DType) -> Result<()> {
    let floats =
        Vec::from_iter(parameters.into_iter().filter(|(.., blob)| blob.dtype().is_float()));
    let conversions = Vec::from_iter(floats.iter().map(|(name, is_statistic, blob)| {
        (name.clone(), blob.view(), if *is_statistic { dtype.compute() } else { dtype })
    }));
    refuse_overflow(&conversions)?;
    let cast =
        eval_all(Vec::<Expr>::from_iter(conversions.iter().map(|(_, view, to)| view.cast(*to))))?;
    floats.into_iter().zip(cast).for_each(|((.., old), new)| *old = new);
    Ok(())
}

/// Each conversion is a name, its values and their new dtype. No finite value may become infinite.
fn refuse_overflow(conversions: &[(String, View, DType)]) -> Result<()> {
    let narrows = |(_, from, to): &&(String, View, DType)| {
        from.dtype() != *to && to.size() <= from.dtype().size()
    };
    let narrowing = Vec::from_iter(conversions.iter().filter(narrows));
    let overflows = narrowing
        .iter()
        .map(|(_, from, to)| (from.is_finite() & !from.cast(*to).is_finite()).any(..));
    let mut faults = Vec::new();
    for (overflows, (name, _, to)) in eval_all(Vec::from_iter(overflows))?.iter().zip(narrowing) {
        faults.extend(
            overflows.item_as::<bool>()?.then(|| format!("{name} has a value too large for {to}")),
        );
    }
    ensure!(faults.is_empty(), Argument, "{}: use a dtype with a wider range", faults.join("; "));
    Ok(())
}

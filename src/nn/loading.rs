//! Loads parameters from named entries, and converts their dtype. Both are atomic: after an error, no parameter has
//! changed.

use std::collections::BTreeMap;

use super::{Name, Parameters, prepare};
use crate::{Blob, DType, Expr, Result, View, base::ensure, eval_all, update_all};

/// The names that a partial load could not match, like PyTorch's `missing_keys` and `unexpected_keys`.
#[derive(Debug, Default)]
#[must_use = "a misspelt name leaves its parameter unchanged, so check the unmatched names"]
#[non_exhaustive]
pub struct Unmatched {
    /// The parameters that have no entry.
    pub missing: Vec<String>,
    /// The entries that have no parameter, after renaming.
    pub extra: Vec<String>,
}

/// Whether loading is strict. With `All`, every parameter must have an entry, and every entry a parameter.
#[derive(Clone, Copy, PartialEq)]
pub enum Match {
    All,
    Some,
}

#[cfg_attr(not(feature = "io"), expect(dead_code))]
#[expect(clippy::large_enum_variant, reason = "there is one for each parameter")]
pub enum Entry<'a> {
    Borrowed(View<'a>),
    /// A blob that can replace the parameter without a copy.
    Owned(Blob),
    /// An entry that was not read because no parameter has its name. It also stands in for a missing entry.
    Unread,
}

/// How one parameter gets its value.
#[expect(clippy::large_enum_variant, reason = "there is one for each parameter")]
enum Change<'a> {
    Keep,
    Assign(Expr<'a>),
    Replace(Blob),
}

pub fn load(
    model: &mut dyn Parameters,
    entries: Vec<(String, Entry)>,
    rule: Match,
) -> Result<Unmatched> {
    let (mut faults, mut by_name, mut unmatched) =
        (Vec::new(), BTreeMap::new(), Unmatched::default());
    for (name, entry) in entries {
        faults
            .extend(by_name.insert(name.clone(), entry).map(|_| format!("{name} is there twice")));
    }
    // The checks use `visit`, not `visit_mut`, because `visit_mut` makes an optimiser drop its pending gradients.
    let mut pairs = Vec::new();
    model.visit(&Name::default(), &mut |name, blob| {
        let (text, dtype, shape) = (name.to_string(), blob.dtype(), blob.shape());
        let entry = by_name.remove(&text).unwrap_or(Entry::Unread);
        match entry.view() {
            // As in PyTorch, `num_batches_tracked` may be absent, and then keeps its value.
            None if name.is_statistic() && !dtype.is_float() => {}
            None if rule == Match::Some => unmatched.missing.push(text.clone()),
            None => faults.push(format!("{text} is missing")),
            Some(view) if fits(&view, blob) => {}
            Some(view) => faults.push(format!(
                "{text} is {} {}, but must be {dtype} {shape}",
                view.dtype(),
                view.shape()
            )),
        }
        pairs.push((text, blob, entry));
    });
    unmatched.extra.extend(by_name.into_keys());
    if rule == Match::All || pairs.iter().all(|(.., entry)| entry.view().is_none()) {
        faults
            .extend(unmatched.extra.iter().map(|name| format!("{} is extra", name.escape_debug())));
        faults.extend(unmatched.missing.iter().map(|name| format!("{name} is missing")));
    }
    ensure!(
        faults.is_empty(),
        Argument,
        "the entries do not match the parameters: {}",
        faults.join("; ")
    );
    let plain = pairs.iter().filter(|(_, blob, _)| blob.view().frozen(false).is_none());
    refuse_overflow(&Vec::from_iter(
        plain.filter_map(|(name, blob, entry)| Some((name.clone(), entry.view()?, blob.dtype()))),
    ))?;
    let changes = pairs
        .into_iter()
        .map(|(name, blob, entry)| entry.change_of(blob).map_err(|error| error.during(name)));
    let changes = changes.collect::<Result<Vec<_>>>()?;

    let (mut blobs, mut assigned, mut values, mut replaced) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    model.visit_mut(&Name::default(), &mut |_, blob| blobs.push(blob));
    for (blob, change) in blobs.into_iter().zip(changes) {
        match change {
            Change::Keep => {}
            Change::Assign(value) => {
                assigned.push(blob);
                values.push(value);
            }
            Change::Replace(new) => replaced.push((blob, new)),
        }
    }
    update_all(assigned, |_| values)?;
    replaced.into_iter().for_each(|(blob, new)| blob.replace_with(new));
    model.name_layers();
    Ok(unmatched)
}

fn fits(entry: &View, parameter: &Blob) -> bool {
    let (from, to) = (entry.dtype(), parameter.dtype());
    entry.shape() == parameter.shape() && (from == to || from.is_float() && to.is_float())
}

impl<'a> Entry<'a> {
    fn view(&self) -> Option<View<'_>> {
        match self {
            Entry::Borrowed(view) => Some(view.reborrow()),
            Entry::Owned(blob) => Some(blob.view()),
            Entry::Unread => None,
        }
    }

    fn change_of(self, parameter: &Blob) -> Result<Change<'a>> {
        let dtype = parameter.dtype();
        if let (Some(like), Some(view)) = (parameter.view().frozen(false), self.view()) {
            return prepare::frozen(view, like.matrix.encoding, like.precision, dtype)
                .map(Change::Replace);
        }
        Ok(match self {
            Entry::Owned(blob) if blob.dtype() == dtype && !parameter.is_transposed() => {
                Change::Replace(blob)
            }
            Entry::Owned(blob) => Change::Assign(Expr::from(blob).cast(dtype)),
            Entry::Borrowed(view) => Change::Assign(Expr::from(view).cast(dtype)),
            Entry::Unread => Change::Keep,
        })
    }
}

#[cfg(feature = "io")]
pub fn load_file(
    model: &mut dyn Parameters,
    path: &std::path::Path,
    rename: &dyn Fn(&str) -> Option<String>,
    rule: Match,
) -> Result<Unmatched> {
    let (archive, parameters) =
        (crate::io::Archive::open(path)?, BTreeMap::from_iter(model.named()));
    let mut entries = Vec::new();
    for (stored, name) in
        archive.names_in_file_order().filter_map(|stored| Some((stored, rename(stored)?)))
    {
        let blob =
            parameters.get(&name).map(|parameter| read(&archive, stored, parameter)).transpose()?;
        entries.push((name, blob.map_or(Entry::Unread, Entry::Owned)));
    }
    load(model, entries, rule)
        .map_err(|error| error.during(format_args!("load: {}", path.display())))
}

/// Reads an entry, and converts it to its parameter's dtype or encoding if possible. Converting here means that only
/// one entry at a time is in memory in both formats.
#[cfg(feature = "io")]
fn read(archive: &crate::io::Archive, name: &str, parameter: &Blob) -> Result<Blob> {
    let (shape, dtype, prepared) =
        (parameter.shape(), parameter.dtype(), parameter.view().frozen(false));
    if let Some(like) =
        prepared.filter(|_| shape.len() == 2 && archive.shape(name).is_ok_and(|it| it == *shape))
    {
        return archive.load_quantized(name, like.matrix.encoding)?.into_blob();
    }
    let blob = archive.load(name)?;
    // An entry that does not fit is left unconverted, so that `load` reports it along with all other mismatches.
    let converts = prepared.is_none()
        && blob.dtype() != dtype
        && fits(&blob.view(), parameter)
        && refuse_overflow(&[(String::new(), blob.view(), dtype)]).is_ok();
    if converts { blob.cast(dtype).eval() } else { Ok(blob) }
}

/// Converts the float parameters to `dtype`. Running statistics keep at least `f32`, because their small changes would
/// be rounded away in 16 bits.
pub fn set_dtype(parameters: Vec<(String, bool, &mut Blob)>, dtype: DType) -> Result<()> {
    let floats = parameters.into_iter().filter(|(.., blob)| blob.dtype().is_float());
    let floats = floats.map(|(name, is_statistic, blob)| {
        (name, blob, if is_statistic { dtype.compute() } else { dtype })
    });
    // Initial weights that have not been sampled yet cannot overflow, so their sampling stays deferred.
    let (mut undrawn, mut others) = (Vec::new(), Vec::new());
    for (name, blob, to) in floats {
        match blob.deferred_cast(to) {
            Some(new) => undrawn.push((blob, new)),
            None => others.push((name, blob, to)),
        }
    }
    let conversions =
        Vec::from_iter(others.iter().map(|(name, blob, to)| (name.clone(), blob.view(), *to)));
    refuse_overflow(&conversions)?;
    let cast =
        eval_all(Vec::<Expr>::from_iter(conversions.iter().map(|(_, view, to)| view.cast(*to))))?;
    others
        .into_iter()
        .map(|(_, old, _)| old)
        .zip(cast)
        .chain(undrawn)
        .for_each(|(old, new)| *old = new);
    Ok(())
}

/// Returns an error if a conversion would turn a finite value into infinity. Each conversion is a name, the values, and
/// the new dtype.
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

//! Shape, index, order and statistics against `plain.rs`, over dtypes and layouts.

use blobmath::{DType::*, *};
use proptest::{collection::vec, prelude::*, sample::select};

use crate::{common::*, plain::*, properties::for_all};

#[derive(Clone, Debug)]
struct Case {
    shape: Vec<usize>,
    dtype: DType,
    axis: usize,
    count: usize,
    shift: isize,
    seed: u32,
}

/// The inputs of a check: arrays of one shape, in varying memory layouts.
struct Given<'a> {
    x: View<'a>,
    y: View<'a>,
    plain: [Plain; 2],
    case: &'a Case,
}

fn cases(extents: &'static [usize], rank: usize) -> impl Strategy<Value = Case> {
    let dtypes = Vec::from_iter(all_dtypes().chain([F32; 4]));
    (
        vec(select(extents), 1..=rank),
        select(dtypes),
        0..12usize,
        0..8usize,
        -7..8isize,
        any::<u32>(),
    )
        .prop_map(|(shape, dtype, axis, count, shift, seed)| Case {
            axis: axis % shape.len(),
            shape,
            dtype,
            count,
            shift,
            seed,
        })
}

impl Case {
    fn roll(&self, salt: usize, sides: usize) -> usize {
        let mixed = (u64::from(self.seed) << 32 | salt as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 33) as usize % sides
    }

    /// Returns pseudo-random integers from `least` up to, but excluding, `least + count`.
    fn numbers(&self, shape: &[usize], salt: usize, least: f64, count: usize) -> Plain {
        let mut salts = salt << 20..;
        Plain::new(shape, |_| least + self.roll(salts.next().unwrap(), count) as f64)
    }

    /// Stored backwards or not, transposed or not, and with gaps or not.
    fn stored(&self, plain: &Plain, dtype: DType, salt: usize) -> (Blob, isize, bool) {
        let (step, is_transposed) =
            ([1isize, 1, -1, 2][self.roll(salt, 4)], self.roll(salt + 9, 3) == 0);
        let mut shape = with(&plain.shape, 0, plain.shape[0] * step.unsigned_abs());
        let last = if is_transposed { shape.len() - 1 } else { 0 };
        shape.swap(0, last);
        let stored = Plain::new(&shape, |index| {
            let mut index = index.to_vec();
            index.swap(0, last);
            index[0] =
                if step < 0 { plain.shape[0] - 1 - index[0] } else { index[0] / step as usize };
            plain.at(&index)
        });
        (blob(shape, dtype, stored.values), step, is_transposed)
    }

    fn check(&self, check: fn(&Given) -> Result<()>) -> Result<()> {
        let (least, count) = match self.dtype {
            Bool => (0.0, 2),
            U8 | U16 | U32 | U64 => (0.0, 5),
            _ => (-2.0, 5),
        };
        let plain = [1, 2].map(|salt| self.numbers(&self.shape, salt, least, count));
        let stored = [0, 1].map(|which| self.stored(&plain[which], self.dtype, which));
        check(&Given { x: view(&stored[0])?, y: view(&stored[1])?, plain, case: self })
    }
}

fn view((blob, step, is_transposed): &(Blob, isize, bool)) -> Result<View<'_>> {
    blob.swap_axes(0, -isize::from(*is_transposed))?.step(0, *step)
}

impl Given<'_> {
    /// Checks `got` against `wanted`, both evaluated into a new blob and assigned to a transposed destination.
    #[track_caller]
    fn expect(&self, got: Expr, wanted: Plain) -> Result<()> {
        let new = got.clone().eval()?;
        assert_eq!(new.shape()[..], wanted.shape);
        let rounding =
            [(F16, 2e-3), (BF16, 2e-2), (F32, 1e-5)].into_iter().find(|it| it.0 == new.dtype());
        let greatest = wanted
            .values
            .iter()
            .filter(|it| it.is_finite())
            .fold(1.0, |most, it| it.abs().max(most));
        let tolerance = rounding.map_or(1e-13, |it| it.1) * greatest;
        assert_close(&new, wanted.values.clone(), tolerance);

        let reversed = Vec::from_iter((0..wanted.shape.len()).rev());
        let mut old = filled(new.permute(&reversed)?.shape(), new.dtype(), 1);
        assign(&mut old.view_mut().permute(&reversed)?, got)?;
        assert_close(old.permute(&reversed)?, wanted.values, tolerance);
        Ok(())
    }

    /// Returns the first array, either as a leaf or as a computed expression with the same values.
    fn first(&self) -> Expr<'_> {
        if self.case.roll(77, 2) == 0 { (&self.x).into() } else { self.x.maximum(&self.x) }
    }

    /// Returns the axis, the same axis as an index that may be negative, and the axis's size.
    fn axis(&self) -> (usize, isize, usize) {
        let Case { axis, ref shape, .. } = *self.case;
        (axis, axis as isize - (self.case.roll(78, 2) * shape.len()) as isize, shape[axis])
    }

    fn indices(&self, shape: &[usize], below: usize) -> (Plain, (Blob, isize, bool)) {
        let plain = self.case.numbers(shape, 3, 0.0, below);
        let stored = self.case.stored(&plain, [I64, I64, I32, U16, F32][self.case.roll(79, 5)], 5);
        (plain, stored)
    }
}

fn joins(it: &Given) -> Result<()> {
    let ((axis, named, n), [a, b], Case { count, shift, shape, .. }) =
        (it.axis(), &it.plain, it.case);
    let joined = Plain::new(&with(shape, axis, 3 * n), |index| {
        [a, b, a][index[axis] / n].at(&with(index, axis, index[axis] % n))
    });
    it.expect(concat(named, [it.first(), (&it.y).into(), it.first()]), joined)?;
    let stacked = Plain::new(&[&shape[..axis], &[2], &shape[axis..]].concat(), |index| {
        [a, b][index[axis]].at(&without(index, axis))
    });
    it.expect(stack(axis as isize, [it.first(), (&it.y).into()]), stacked)?;
    let cut = (*count).min(n);
    let [early, late] = it.first().split(named, [cut, INFER]);
    it.expect(early, a.picked(axis, cut, |at| at))?;
    it.expect(late, a.picked(axis, n - cut, |at| at + cut))?;
    let rolled = |at: usize| (at as isize - shift).rem_euclid(n as isize) as usize;
    it.expect(it.first().roll(named, *shift), a.picked(axis, n, rolled))?;
    it.expect(it.first().repeat(named, *count), a.picked(axis, n * count, |at| at / count))?;
    let times = with(&vec![1; shape.len()], axis, *count);
    it.expect(it.first().tile(times), a.picked(axis, n * count, |at| at % n))
}

fn padding(it: &Given) -> Result<()> {
    let Case { count: before, shift, ref shape, .. } = *it.case;
    let (axes, after) = (it.case.axis..shape.len(), shift.unsigned_abs());
    let modes = [Pad::Constant(1.0), Pad::Edge, Pad::Reflect, Pad::Wrap];
    let mode = modes[it.case.roll(80, if shape.contains(&0) { 1 } else { 4 })];
    let padded = axes.clone().fold(it.plain[0].clone(), |x, axis| {
        let n = shape[axis] as isize;
        x.along(axis, before + shape[axis] + after, |line| {
            let element = |mut at: isize| match mode {
                Pad::Edge => line[at.clamp(0, n - 1) as usize],
                Pad::Wrap => line[at.rem_euclid(n) as usize],
                Pad::Reflect => {
                    while n > 1 && !(0..n).contains(&at) {
                        at = if at < 0 { -at } else { 2 * (n - 1) - at };
                    }
                    line[at.clamp(0, n - 1) as usize]
                }
                _ => line.get(at as usize).copied().unwrap_or(1.0),
            };
            (-(before as isize)..n + after as isize).map(element).collect()
        })
    });
    it.expect(
        it.first().pad(Vec::from_iter(axes.map(|axis| axis as isize)), [before, after], mode),
        padded,
    )
}

fn views(it: &Given) -> Result<()> {
    let ((axis, named, n), a, Case { count, shift, shape, .. }) =
        (it.axis(), &it.plain[0], it.case);
    let (rank, step) = (shape.len(), count + 1);
    it.expect(it.first().flip(named), a.picked(axis, n, |at| n - 1 - at))?;
    let backwards = a.picked(axis, n.div_ceil(step), |at| n - 1 - at * step);
    it.expect(it.first().step(named, -(step as isize)), backwards)?;
    if n > 0 {
        it.expect(it.first().index(named, count % n), a.folded(axis, |line| line[count % n]))?;
    }
    let moved = Plain::new(&[without(shape, axis), vec![n]].concat(), |index| {
        a.at(&[&index[..axis], &index[rank - 1..], &index[axis..rank - 1]].concat())
    });
    it.expect(it.first().move_axis(named, -1).flatten(0), Plain::vector(moved.values))?;
    let spread = Plain::new(&[&[2], &shape[..]].concat(), |index| a.at(&index[1..]));
    it.expect(it.first().broadcast(&spread.shape[..]), spread)?;
    let [ref batch @ .., rows, columns] = shape[..] else { return Ok(()) };

    let above = |index: &[usize]| index[rank - 1] as isize - index[rank - 2] as isize;
    let masked = |keeps: &dyn Fn(isize) -> bool| {
        Plain::new(shape, |at| if keeps(above(at)) { a.at(at) } else { 0.0 })
    };
    it.expect(it.first().tril(*shift), masked(&|offset| offset <= *shift))?;
    it.expect(it.first().triu(*shift), masked(&|offset| offset >= *shift))?;
    let on_it = indices(&[rows, columns])
        .into_iter()
        .filter(|at| at[1] as isize - at[0] as isize == *shift);
    let on_it = Vec::from_iter(on_it);
    let diagonal = Plain::new(&[batch, &[on_it.len()]].concat(), |at| {
        a.at(&[&at[..rank - 2], &on_it[at[rank - 2]]].concat())
    });
    it.expect(it.first().diagonal(*shift), diagonal)
}

fn indexing(it: &Given) -> Result<()> {
    let ((axis, named, n), a, Case { shape, dtype, .. }) = (it.axis(), &it.plain[0], it.case);
    let count = if n == 0 { 0 } else { it.case.count };
    let (rows, stored) = it.indices(&[count], n);
    it.expect(
        it.first().take(named, view(&stored)?),
        a.picked(axis, count, |at| rows.values[at] as usize),
    )?;
    it.expect(
        view(&stored)?.one_hot(n, *dtype),
        Plain::new(&[count, n], |at| f64::from(rows.values[at[0]] == at[1] as f64)),
    )?;

    let selected = with(shape, axis, count);
    let extent = |other: usize| {
        if other != axis && it.case.roll(90 + other, 3) == 0 { 1 } else { selected[other] }
    };
    let (index, stored) = it.indices(&Vec::from_iter((0..shape.len()).map(extent)), n);
    let place = |at: &[usize]| with(at, axis, index.at(at) as usize);
    let taken = Plain::new(&selected, |at| a.at(&place(at)));
    it.expect(it.first().take_along_axis(named, view(&stored)?), taken)?;

    let new = it.case.numbers(&selected, 4, 0.0, if *dtype == Bool { 2 } else { 4 });
    let values = it.case.stored(&new, *dtype, 6);
    let scattered = |combine: fn(f64, f64) -> f64| {
        let mut result = a.clone();
        for at in indices(&selected) {
            let old = &mut result.values[a.position(&place(&at))];
            *old = combine(*old, new.at(&at));
        }
        result
    };
    it.expect(it.first().scatter(named, view(&stored)?, view(&values)?), scattered(|_, new| new))?;
    it.expect(it.first().scatter_max(named, view(&stored)?, view(&values)?), scattered(f64::max))?;
    if *dtype != Bool {
        let (mut in_place, sums) = (it.x.to_blob()?, scattered(|old, new| old + new));
        let (index, values) = (view(&stored)?, view(&values)?);
        update(&mut in_place, |x| x.scatter_add(named, &index, &values))?;
        assert_values(in_place, sums.values.clone());
        it.expect(it.first().scatter_add(named, index, values), sums)?;
    }
    Ok(())
}

fn ordering(it: &Given) -> Result<()> {
    let ((axis, named, n), a) = (it.axis(), &it.plain[0]);
    let order = [Order::Ascending, Order::Descending][it.case.roll(81, 2)];
    let first = |k: usize, order: Order, gives_positions: bool| {
        a.along(axis, k, |line| {
            let mut pairs = Vec::from_iter(line.into_iter().zip((0..n).map(|at| at as f64)));
            pairs.sort_by(|a, b| {
                if order == Order::Ascending {
                    ascending(&a.0, &b.0)
                } else {
                    ascending(&b.0, &a.0)
                }
            });
            pairs[..k].iter().map(|pair| if gives_positions { pair.1 } else { pair.0 }).collect()
        })
    };
    it.expect(it.first().sort(named, order), first(n, order, false))?;
    it.expect(it.first().argsort(named, order), first(n, order, true))?;
    let k = it.case.count.min(n);
    let [values, positions] = it.first().top_k(named, k);
    it.expect(values, first(k, Order::Descending, false))?;
    it.expect(positions, first(k, Order::Descending, true))?;

    let sorted = it.y.flatten(0).sort(0, Order::Ascending);
    let count = |goes_before: fn(f64, f64) -> bool| {
        Plain::new(&a.shape, |at| {
            it.plain[1].values.iter().filter(|&&it| goes_before(it, a.at(at))).count() as f64
        })
    };
    if a.values.len() < 500 {
        it.expect(
            sorted.clone().searchsorted(it.first(), Side::Left),
            count(|it, value| it < value),
        )?;
        it.expect(sorted.searchsorted(it.first(), Side::Right), count(|it, value| it <= value))?;
    }
    let few = it.case.count.min(a.values.len());
    let found = Plain::new(&a.shape, |at| it.plain[1].values[..few].contains(&a.at(at)).into());
    it.expect(it.first().isin(it.y.flatten(0).slice(0, ..few)), found)
}

fn scans(it: &Given) -> Result<()> {
    let ((axis, named, n), a, dtype) = (it.axis(), &it.plain[0], it.case.dtype);
    it.expect(it.first().cumsum(named), a.scanned(axis, |a, b| a + b))?;
    it.expect(it.first().cummax(named), a.scanned(axis, f64::max))?;
    it.expect(it.first().cummin(named), a.scanned(axis, f64::min))?;
    if n < 8 {
        it.expect(it.first().cumprod(named), a.scanned(axis, |a, b| a * b))?;
    }
    let steps = a
        .along(axis, n.saturating_sub(1), |line| line.windows(2).map(|it| it[1] - it[0]).collect());
    it.expect(it.first().cast(if dtype.is_float() { dtype } else { I16 }).diff(named), steps)
}

fn statistics(it: &Given) -> Result<()> {
    let ((axis, named, n), a) = (it.axis(), &it.plain[0]);
    let sum = |of: &dyn Fn(f64) -> f64, then: fn(f64) -> f64| {
        a.folded(axis, |line| then(line.into_iter().map(of).sum()))
    };
    it.expect(it.first().count_nonzero(named), sum(&|x| (x != 0.0).into(), |count| count))?;
    it.expect(it.first().any(named), sum(&|x| x.abs(), |total| (total > 0.0).into()))?;
    it.expect(it.first().all(named), sum(&|x| (x == 0.0).into(), |zeros| (zeros == 0.0).into()))?;
    if !it.case.dtype.is_float() {
        return Ok(());
    }
    it.expect(it.first().logsumexp(named), sum(&f64::exp, f64::ln))?;
    it.expect(it.first().norm(named, 1), sum(&f64::abs, |total| total))?;
    it.expect(it.first().norm(named, 2), sum(&|x| x * x, f64::sqrt))?;
    it.expect(it.first().norm(named, 3), sum(&|x| x.abs().powi(3), f64::cbrt))?;
    it.expect(
        it.first().norm(named, INF),
        a.folded(axis, |line| line.iter().fold(0.0, |most, x| x.abs().max(most))),
    )?;
    let correction = it.case.count % 2;
    let variance = a.along(axis, 1, |line| {
        let mean = line.iter().sum::<f64>() / n as f64;
        vec![
            line.iter().map(|x| (x - mean).powi(2)).sum::<f64>()
                / n.saturating_sub(correction) as f64,
        ]
    });
    it.expect(it.first().var(keepdims(named), correction as f64), variance)
}

fn eager(it: &Given) -> Result<()> {
    let ((axis, named, n), [a, b], shape) = (it.axis(), &it.plain, &it.case.shape);
    let places = Vec::from_iter(indices(shape).into_iter().filter(|at| b.at(at) != 0.0));
    it.expect(
        it.y.nonzero()?.into(),
        Plain::new(&[places.len(), shape.len()], |at| places[at[0]][at[1]] as f64),
    )?;
    it.expect(
        it.first().masked_select(it.y.ne(0))?,
        Plain::vector(places.iter().map(|at| a.at(at))),
    )?;

    let counts = it.case.numbers(&[n], 7, 0.0, 3).values;
    let sources = Vec::from_iter((0..n).flat_map(|at| vec![at; counts[at] as usize]));
    let repeated = it.first().repeat_each(named, blob([n], U8, counts))?;
    it.expect(repeated, a.picked(axis, sources.len(), |at| sources[at]))?;

    let mut distinct = a.values.clone();
    distinct.sort_by(ascending);
    distinct.dedup();
    let position =
        |list: &[f64], value: f64| list.iter().position(|&it| it == value).unwrap() as f64;
    let for_each = |of: &dyn Fn(f64) -> f64| Plain::vector(distinct.iter().map(|&it| of(it)));
    let Unique { values, indices, inverse, counts, .. } = it.first().unique_all()?;
    it.expect(it.first().unique()?.into(), for_each(&|value| value))?;
    it.expect(values.into(), for_each(&|value| value))?;
    it.expect(indices.into(), for_each(&|value| position(&a.values, value)))?;
    it.expect(
        counts.into(),
        for_each(&|value| a.values.iter().filter(|&&it| it == value).count() as f64),
    )?;
    it.expect(inverse.into(), Plain::new(shape, |at| position(&distinct, a.at(at))))
}

macro_rules! families {
    ($($family:ident)*) => {$(
        mod $family {
            use super::*;

            #[test]
            fn agrees_with_the_plain_reference() {
                const SMALL: &[usize] = &[0, 1, 1, 2, 2, 3, 3, 3, 4, 5, 7];
                let run = |device: &Device, count, extents, rank| {
                    on(device, 2, || {
                        for_all(count, cases(extents, rank), |case| case.check(super::$family).unwrap());
                        Ok(())
                    })
                };
                run(&Device::cpu(), 150, SMALL, 4);
                run(&Device::cpu(), 25, &[1, 9, 70, 300], 2);
                run(&UNFUSED, 60, SMALL, 3);
                on_gpus(|gpu| run(gpu, 25, &[0, 1, 2, 3, 3, 5, 9], 3));
            }
        }
    )*};
}

families!(joins padding views indexing ordering scans statistics eager);

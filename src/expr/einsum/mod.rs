//! `einsum`, built from transposes, sums and matrix products.

mod subscripts;

use subscripts::{Label, Labels, Subscripts, describe, parse};

use super::{Expr, compose::compose, dot, methods::listed};
use crate::base::{Dims, Result, Shape, ensure};

const MAX_OPERANDS: usize = 64;

/// Evaluates an Einstein summation, as `numpy.einsum` and `torch.einsum` do. It multiplies up to 64 operands, and sums
/// over every letter that is not in the output.
///
/// A letter that appears twice in one operand takes a diagonal, `...` stands for any further axes, and axes of size 1
/// broadcast. Without `->`, the output has the letters that appear exactly once, in alphabetical order.
///
/// Operands are contracted in pairs, greedily: the pair whose contraction leaves the fewest elements in memory goes
/// first. Float operands are multiplied by [`dot`].
///
/// ```
/// # use blobmath::*;
/// let (q, k) = (Blob::zeros([8, 5, 16], DType::F32)?, Blob::zeros([8, 7, 16], DType::F32)?);
/// assert_eq!(einsum("bqd, bkd -> bqk", [&q, &k]).shape()?, [8, 5, 7]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn einsum<'e>(subscripts: &str, operands: impl IntoIterator<Item: Into<Expr<'e>>>) -> Expr<'e> {
    let operands = listed(operands);
    compose("einsum", [], |[]| build(subscripts, &operands))
}

/// An operand or a partial result. Each label appears once, and axes of size 1 have been removed.
struct Term<'e> {
    value: Expr<'e>,
    labels: Labels,
}

/// A set of labels, with one bit for each.
type LabelSet = u128;

/// The axis size of each label.
struct Extents([usize; LabelSet::BITS as usize]);

fn build<'e>(text: &str, operands: &[Expr<'e>]) -> Result<Expr<'e>> {
    let count = operands.len();
    ensure!(
        count <= MAX_OPERANDS,
        Argument,
        "there are {count} operands, but the limit is {MAX_OPERANDS}"
    );
    let shapes = operands.iter().map(Expr::extents).collect::<Result<Vec<_>>>()?;
    let Subscripts { inputs, output } = parse(text, &shapes)?;
    let extents = Extents::of(&inputs, &shapes)?;
    let mut terms = Vec::with_capacity(count);
    for (operand, labels) in operands.iter().zip(inputs) {
        terms.push(Term::new(operand.clone(), labels)?);
    }

    // The labels that are still needed by the output or by any term that is not `left_out`.
    let needed = |terms: &[Term], left_out: [usize; 2]| {
        let others = (0..terms.len()).filter(|index| !left_out.contains(index));
        others.fold(set_of(&output), |set, index| set | set_of(&terms[index].labels))
    };
    for index in 0..terms.len() {
        terms[index] = terms[index].sum_except(needed(&terms, [index; 2]));
    }
    while terms.len() > 1 {
        // The cost of contracting a pair: first the growth in memory, then the number of multiplications.
        let cost = |pair: [usize; 2]| {
            let [a, b] = pair.map(|index| set_of(&terms[index].labels));
            let result = extents.size((a | b) & needed(&terms, pair));
            [result - extents.size(a) - extents.size(b), extents.size(a | b)]
        };
        let pairs = (1..terms.len()).flat_map(|b| (0..b).map(move |a| [a, b]));
        let best =
            pairs.map(|pair| (cost(pair), pair)).reduce(|x, y| if y.0 < x.0 { y } else { x });
        let (_, [a, b]) = best.expect("at least two terms are left, so there is a pair");
        terms[a] = terms[a].times(&terms[b], needed(&terms, [a, b]), &extents);
        terms.remove(b);
    }
    Ok(terms[0].arranged(&output).reshape(extents.shape(&output)))
}

fn set_of(labels: &[Label]) -> LabelSet {
    labels.iter().fold(0, |set, label| set | 1 << label)
}

fn among(labels: &[Label], set: LabelSet) -> Labels {
    labels.iter().copied().filter(|label| set >> label & 1 == 1).collect()
}

impl Extents {
    fn of(inputs: &[Labels], shapes: &[Shape]) -> Result<Extents> {
        let mut extents = Extents([1; _]);
        for (index, (labels, shape)) in inputs.iter().zip(shapes).enumerate() {
            for (&label, &extent) in labels.iter().zip(shape.iter()).filter(|it| *it.1 != 1) {
                let earlier = std::mem::replace(&mut extents.0[usize::from(label)], extent);
                ensure!(
                    earlier == 1 || earlier == extent,
                    Shape,
                    "{} has size {extent} in operand {index}, which is {shape}, but size {earlier} in an earlier operand",
                    describe(label)
                );
            }
        }
        Ok(extents)
    }

    fn shape(&self, labels: &[Label]) -> Shape {
        Shape::of(labels.iter().map(|&label| self.0[usize::from(label)]))
    }

    fn size(&self, mut set: LabelSet) -> f64 {
        let mut size = 1.0;
        while set != 0 {
            size *= self.0[set.trailing_zeros() as usize] as f64;
            set &= set - 1;
        }
        size
    }
}

impl<'e> Term<'e> {
    fn new(mut value: Expr<'e>, mut labels: Labels) -> Result<Term<'e>> {
        let twice = |labels: &Labels| {
            (0..labels.len())
                .find_map(|b| Some((labels[..b].iter().position(|&it| it == labels[b])?, b)))
        };
        while let Some((a, b)) = twice(&labels) {
            let (shape, label) = (value.extents()?, labels.remove(b));
            ensure!(
                shape[a] == shape[b],
                Shape,
                "{} appears twice in an operand of shape {shape}, but the two axes differ in size",
                describe(label)
            );
            value = value.move_axis(b as isize, -1).move_axis(a as isize, -1).diagonal(0);
            labels.remove(a);
            labels.push(label);
        }
        let shape = value.extents()?;
        let labels = labels.into_iter().zip(shape.iter()).filter(|it| *it.1 != 1).map(|it| it.0);
        Ok(Term { value: value.reshape(shape.without_ones()), labels: labels.collect() })
    }

    /// The value with its axes permuted into the order of `labels`. Labels that this term lacks are skipped.
    fn arranged(&self, labels: &[Label]) -> Expr<'e> {
        let axis_of = |label| self.labels.iter().position(|own| own == label);
        self.value.clone().permute(&labels.iter().filter_map(axis_of).collect::<Dims<_>>())
    }

    fn sum_except(&self, needed: LabelSet) -> Term<'e> {
        let is_summed = |&axis: &isize| needed >> self.labels[axis as usize] & 1 == 0;
        let axes: Dims<isize> = (0..self.labels.len() as isize).filter(is_summed).collect();
        let (value, dtype) = (self.value.clone(), self.value.own_dtype());
        let value = match &axes[..] {
            [] => value,
            axes if dtype.is_float() => value.sum(axes),
            axes => value.sum(axes).cast(dtype),
        };
        Term { value, labels: among(&self.labels, needed) }
    }

    fn times(&self, other: &Term<'e>, needed: LabelSet, extents: &Extents) -> Term<'e> {
        let (own, theirs) = (set_of(&self.labels), set_of(&other.labels));
        let [batch, rows, summed] =
            [theirs & needed, !theirs, theirs & !needed].map(|set| among(&self.labels, set));
        let columns = among(&other.labels, !own);
        let joined =
            |lists: &[&Labels]| Labels::from_iter(lists.iter().copied().flatten().copied());

        let is_matrix_product = !(summed.is_empty() || rows.is_empty() && columns.is_empty());
        if !(is_matrix_product && self.value.own_dtype().is_float()) {
            let labels = joined(&[&batch, &rows, &columns, &summed]);
            let spread = |term: &Term<'e>| {
                let extent = |label| {
                    if term.labels.contains(label) { extents.0[usize::from(*label)] } else { 1 }
                };
                term.arranged(&labels).reshape(Shape::of(labels.iter().map(extent)))
            };
            return Term { value: spread(self) * spread(other), labels }.sum_except(needed);
        }
        let matrices = |term: &Term<'e>, down: &Labels, across: &Labels| {
            let mut shape = extents.shape(&batch);
            shape.0.extend([down, across].map(|labels| extents.shape(labels).iter().product()));
            term.arranged(&joined(&[&batch, down, across])).reshape(shape)
        };
        let labels = joined(&[&batch, &rows, &columns]);
        let product = dot(matrices(self, &rows, &summed), matrices(other, &summed, &columns));
        Term { value: product.reshape(extents.shape(&labels)), labels }
    }
}

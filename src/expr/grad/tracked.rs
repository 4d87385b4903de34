//! Running statistics, which a forward pass notes in its graph and an optimiser stores.

use super::{leaves::Region, walk::Order};
use crate::{
    base::Result,
    blob::Blob,
    expr::{
        Expr,
        graph::{Link, Mark, Operation},
    },
    memory::List,
};

/// The marks in one loss, in the order of the forward pass.
pub struct Tracked<'a>(List<(Link<'a>, f64)>);

impl<'a> Expr<'a> {
    /// The same value. Training on it makes `statistic` into `statistic * kept + addend`.
    pub(crate) fn tracking(self, statistic: &'a Blob, kept: f64, addend: Self) -> Self {
        let (mark, shape) = (Mark::Tracks(kept.to_bits()), self.0.shape.clone());
        Expr::node(Operation::Mark(mark), [self, statistic.expr(), addend], shape)
    }
}

impl<'a> Tracked<'a> {
    pub fn in_loss(loss: &Expr<'a>) -> Result<Self> {
        let mut nodes = Order::new();
        nodes.visit(&loss.0, |node| node.args.clone())?;
        let marks = nodes.iter().filter_map(|step| match step.link.operation()? {
            Operation::Mark(Mark::Tracks(kept)) => Some((step.link.clone(), f64::from_bits(kept))),
            _ => None,
        });
        Ok(Tracked(marks.collect()))
    }

    /// What becomes of `statistic` if its value is `now`, unless the loss leaves it alone.
    pub fn next(&self, statistic: &Blob, now: &'a Blob) -> Option<Expr<'a>> {
        let (leaf, dtype) = (statistic.expr(), statistic.dtype());
        let region = Region::of(&leaf.0)?;
        let is_own = |mark: &Link| Region::of(mark.arg(1)).is_some_and(|it| it.is_same(&region));
        self.0.iter().filter(|(mark, _)| is_own(mark)).fold(None, |so_far, (mark, kept)| {
            let old = so_far.unwrap_or_else(|| now.expr());
            let old = if *kept == 1.0 { old } else { old * *kept };
            Some(old + Expr(mark.arg(2).clone()).cast(dtype))
        })
    }
}

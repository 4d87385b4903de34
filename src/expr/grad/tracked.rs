//! Running statistics, such as a batch norm's. The forward pass records their updates in its graph, and an optimiser
//! stores them.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering},
};

use super::walk::Order;
use crate::{
    base::{Result, ensure, error},
    blob::Blob,
    expr::{
        Expr, compose,
        graph::{Kind, Link, Mark, Operation},
    },
    memory::List,
};

/// The running statistics that a loss [tracks](Expr::tracking). Use it to write a training step of your own.
///
/// An expression only borrows a model, so it cannot update the model's statistics. To keep those updates from being
/// lost, the gradient of such a loss is an error until [`Tracked::in_loss`] has found them. An
/// [`Optimizer`](crate::optim::Optimizer) does that automatically.
///
/// ```
/// # use blobmath::*;
/// let (x, average) = (Blob::full([], 4.0)?, Blob::full([], 2.0)?);
/// let loss = x.square().tracking(&average, 0.75, &x * 0.25);
/// let next = Tracked::in_loss(&loss)?.next(&average, &average);
/// assert_eq!(next.unwrap().item()?, 2.5);
/// # Ok::<(), Error>(())
/// ```
pub struct Tracked<'a>(List<Change<'a>>);

/// One call of [`Expr::tracking`]. The changes are sorted by their storage, and then by the order of the calls
/// (`turn`).
struct Change<'a> {
    storage: usize,
    turn: u64,
    kept: f64,
    addend: Link<'a>,
}

/// Identifies a statistic by the address of its storage, which is stable for as long as the blob is borrowed.
fn storage_of(statistic: &Link) -> Option<usize> {
    let Kind::View(view) = &statistic.kind else { return None };
    view.space().map(|(storage, _)| storage)
}

/// Returns an error if the loss has running statistics that `Tracked` has not found, since the training step would not
/// update them.
pub(super) fn require_found(loss: &Link) -> Result<()> {
    let is_open = |node: &Link| node.has_statistics && !node.is_tracked.load(Ordering::Relaxed);
    if !is_open(loss) {
        return Ok(());
    }
    let mut nodes = Order::new();
    nodes.visit(loss, |node, position| is_open(node.arg(position)))?;
    let is_mark =
        |node: &&Link| matches!(node.operation(), Some(Operation::Mark(Mark::Tracks { .. })));
    nodes.iter().find(is_mark).map_or(Ok(()), |mark| {
        Err(error!(
            Argument,
            "the loss has running statistics ({}) that nothing would store: use an `Optimizer`, store what \
             `Tracked::in_loss` finds, or call `set_training(false)`",
            mark.caller
        ))
    })
}

impl fmt::Debug for Tracked<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Tracked").field("marks", &self.0.len()).finish()
    }
}

impl<'a> Expr<'a> {
    /// Returns the same value, and records an update of a running statistic.
    ///
    /// An optimiser that trains on the value sets `statistic` to `statistic * kept + addend`, provided that the model
    /// names that blob as [a statistic](crate::nn::Name::then_statistic).
    ///
    /// ```
    /// # use blobmath::*;
    /// let (x, average) = (Blob::full([], 4.0)?, Blob::full([], 2.0)?);
    /// assert_eq!(x.square().tracking(&average, 0.75, &x * 0.25).item()?, 16.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn tracking(self, statistic: &'a Blob, kept: f64, addend: impl Into<Expr<'a>>) -> Self {
        static TURNS: AtomicU64 = AtomicU64::new(0);
        compose("tracking", [self, addend.into()], |[value, addend]| {
            ensure!(kept.is_finite(), Argument, "`kept` is {kept}, but must be finite");
            let mark =
                Mark::Tracks { kept: kept.to_bits(), turn: TURNS.fetch_add(1, Ordering::Relaxed) };
            let shape = value.extents()?;
            Ok(Expr::node(Operation::Mark(mark), [value, statistic.expr(), addend], shape))
        })
    }
}

impl<'a> Tracked<'a> {
    /// Finds the running statistics that `loss` tracks. Several updates of one statistic apply in the order in which
    /// they were recorded.
    ///
    /// ```
    /// # use blobmath::*;
    /// Tracked::in_loss(&Expr::from(1.0))?;
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Argument` if the loss has more nodes than one evaluation allows.
    pub fn in_loss(loss: &Expr<'a>) -> Result<Self> {
        if !loss.0.has_statistics {
            return Ok(Tracked(List::new()));
        }
        let mut nodes = Order::new();
        nodes.visit(&loss.0, |node, position| node.arg(position).has_statistics)?;
        nodes.iter().for_each(|node| node.is_tracked.store(true, Ordering::Relaxed));
        let change = |link: &Link<'a>| match link.operation()? {
            Operation::Mark(Mark::Tracks { kept, turn }) => {
                let (storage, kept) = (storage_of(link.arg(1))?, f64::from_bits(kept));
                Some(Change { storage, turn, kept, addend: link.arg(2).clone() })
            }
            _ => None,
        };
        let mut changes: List<_> = nodes.iter().filter_map(change).collect();
        changes.sort_unstable_by_key(|it| (it.storage, it.turn));
        Ok(Tracked(changes))
    }

    /// Returns the new value of `statistic`, given that its current value is `now`. Returns `None` if the loss does not
    /// update it.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::full([], 4.0)?;
    /// assert!(Tracked::in_loss(&x.square())?.next(&x, &x).is_none());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn next(&self, statistic: &Blob, now: &'a Blob) -> Option<Expr<'a>> {
        let storage = storage_of(&statistic.expr().0)?;
        let own = &self.0[self.0.partition_point(|it| it.storage < storage)..];
        own.iter().take_while(|it| it.storage == storage).fold(None, |so_far, change| {
            let old = so_far.unwrap_or_else(|| now.expr());
            let old = if change.kept == 1.0 { old } else { old * change.kept };
            Some(old + Expr(change.addend.clone()).cast(statistic.dtype()))
        })
    }
}

//! Matches the targets of a gradient to the views in the loss. They are matched by the memory that they cover, not by
//! the nodes that hold them.
//!
//! If a target and the views in the loss have different layouts, they are all rewritten as views of one vector that
//! stands for their storage. The gradient of that vector is then computed like any other.

use std::ops::Range;

use super::{
    region::{FlatStorage, Region},
    sum::filled,
    walk::Ids,
};
use crate::{base::Result, expr::Expr, memory::List};

/// In a cluster of up to this many targets, each target gets its own gradient from just the views that overlap it. In a
/// larger cluster, the targets share one gradient of the whole cluster, so that the work stays linear.
const MAX_SEPARATE: usize = 8;

/// The views in a loss that share elements with a target.
pub struct Leaves<'n, 'a> {
    /// The non-empty targets, sorted by their storage and their start.
    targets: List<Region<'n>>,
    clusters: List<Cluster<'a>>,
    /// The first node with each layout, listed once for each cluster that it overlaps. The last field is the position
    /// in this list of the same cluster's previous entry.
    found: List<(usize, Region<'n>, Option<usize>)>,
    by_start: Ids,
    /// For each storage that the loss uses: 1 if the loss has an empty view of it, and otherwise 0.
    spaces: Ids,
}

/// A group of targets whose memory ranges overlap, directly or transitively.
struct Cluster<'a> {
    space: usize,
    memory: Range<usize>,
    targets: Range<usize>,
    last_found: Option<usize>,
    /// The gradient that its targets share, once it has been built.
    gradient: Option<Option<FlatStorage<'a>>>,
}

/// A function that backpropagates from pairs of a value and its upstream gradient, and returns the gradient of one
/// target.
pub trait PullBack<'a>:
    FnOnce(&[(Expr<'a>, Expr<'a>)], Expr<'a>) -> Result<Option<Expr<'a>>>
{
}

impl<'a, F: FnOnce(&[(Expr<'a>, Expr<'a>)], Expr<'a>) -> Result<Option<Expr<'a>>>> PullBack<'a>
    for F
{
}

impl<'n, 'a> Leaves<'n, 'a> {
    pub fn new(targets: &'n [Expr]) -> Self {
        let regions = targets.iter().filter_map(|it| Region::of(&it.0));
        let mut targets: List<_> = regions.filter(|it| !it.is_empty()).collect();
        targets.sort_unstable_by_key(|target| (target.key(), target.start));
        let mut clusters = List::<Cluster>::with_capacity(targets.len());
        for (index, target) in targets.iter().enumerate() {
            let (space, memory) = (target.key(), target.start..target.end);
            match clusters.last_mut().filter(|it| it.space == space && memory.start < it.memory.end)
            {
                Some(last) => {
                    (last.memory.end, last.targets.end) =
                        (last.memory.end.max(memory.end), index + 1)
                }
                None => clusters.push(Cluster {
                    space,
                    memory,
                    targets: index..index + 1,
                    last_found: None,
                    gradient: None,
                }),
            }
        }
        Leaves { targets, clusters, found: List::new(), by_start: Ids::new(), spaces: Ids::new() }
    }

    /// Returns the range of clusters whose memory overlaps the region's.
    fn near(&self, region: &Region) -> Range<usize> {
        let space = region.key();
        self.clusters.partition_point(|it| (it.space, it.memory.end) <= (space, region.start))
            ..self.clusters.partition_point(|it| (it.space, it.memory.start) < (space, region.end))
    }

    /// Returns the first node whose view is identical to `region`.
    fn same_as(&self, region: &Region) -> Option<usize> {
        let (id, other, _) = self.found[self.by_start.get(region.start_key())?];
        other.is_same(region).then_some(id)
    }

    /// Returns the node that accumulates the gradient of the view `id`, if a target needs it. Identical views share one
    /// node, so that the gradient of a weight that is used repeatedly is summed as the contributions arrive.
    pub fn home(&mut self, id: usize, region: Region<'n>) -> Option<usize> {
        if region.is_empty() || self.spaces.get(region.key()).is_none() {
            self.spaces.insert(region.key(), region.is_empty().into());
        }
        let (mut home, near) = (self.same_as(&region), self.near(&region));
        if home.is_some() || region.is_empty() {
            return home;
        }
        for cluster in &mut self.clusters[near] {
            let targets = &self.targets[cluster.targets.clone()];
            if targets.len() > MAX_SEPARATE || targets.iter().any(|it| it.overlaps(&region)) {
                self.by_start.insert(region.start_key(), self.found.len());
                let before = cluster.last_found.replace(self.found.len());
                self.found.push((id, region, before));
                home = Some(id);
            }
        }
        home
    }

    /// Returns the gradient of `target`, given the `totals` of the nodes. `None` means that the loss does not use the
    /// target, and `Some(None)` means that the gradient is zero.
    pub fn total(
        &mut self,
        target: &Region,
        totals: &[Option<Expr<'a>>],
        pull_back: impl PullBack<'a>,
    ) -> Result<Option<Option<Expr<'a>>>> {
        // An empty view counts as overlapping every other view of its storage.
        let space = self.spaces.get(target.key());
        if target.is_empty() {
            return Ok(space.map(|_| None));
        }
        let (index, found) = (self.near(target).start, &self.found);
        let is_there = self.same_as(target).is_some();
        let cluster = &mut self.clusters[index];
        let all = std::iter::successors(cluster.last_found, |&at| found[at].2).map(|at| &found[at]);
        let overlapping = all.clone().filter(|(_, region, _)| region.overlaps(target));
        if !is_there && overlapping.clone().next().is_none() {
            return Ok((space == Some(1)).then_some(None));
        }
        let with_total =
            |&(id, region, _): &(usize, Region<'n>, _)| Some((region, totals[id].clone()?));
        let mut own = None;
        let gradient = match &mut cluster.gradient {
            Some(shared) => shared,
            shared if cluster.targets.len() > MAX_SEPARATE => shared.insert(gathered(
                all.filter_map(with_total).collect(),
                cluster.memory.clone(),
                pull_back,
            )?),
            _ => match overlapping.filter_map(with_total).collect::<List<_>>() {
                parts if parts.len() == 1 && parts[0].0.is_same(target) && !target.repeats() => {
                    return Ok(Some(Some(parts[0].1.clone())));
                }
                parts => own.insert(gathered(parts, target.start..target.end, pull_back)?),
            },
        };
        gradient.as_mut().map(|whole| whole.view(target)).transpose().map(Some)
    }
}

/// Returns the gradient of a vector that covers both `memory` and the regions of all the `parts`.
fn gathered<'a>(
    parts: List<(Region, Expr<'a>)>,
    memory: Range<usize>,
    pull_back: impl PullBack<'a>,
) -> Result<Option<FlatStorage<'a>>> {
    let Some((first, _)) = parts.first() else { return Ok(None) };
    let start = parts.iter().fold(memory.start, |start, (region, _)| start.min(region.start));
    let end = parts.iter().fold(memory.end, |end, (region, _)| end.max(region.end));
    // This vector is never evaluated. Adding 0 makes it a distinct node.
    let storage = filled(0, first.space.1, &[end - start].into()) + 0;
    let (mut whole, mut seeds) = (FlatStorage::new(storage.clone(), start), List::new());
    for (region, total) in parts {
        seeds.push((whole.view(&region)?, total));
    }
    Ok(pull_back(&seeds, storage)?.map(|values| FlatStorage::new(values, start)))
}

//! Describes which elements of a storage a view covers, and rebuilds the view as an expression over one flat vector.

use crate::{
    base::{Bounds, DType, Dims, Layout, Result, Shape},
    expr::{
        Expr,
        compose::positions,
        graph::{Kind, Node},
        op::Gather,
    },
    memory::List,
};

/// The elements of a storage that a view covers.
#[derive(Clone, Copy)]
pub struct Region<'n> {
    pub space: (usize, DType),
    layout: &'n Layout,
    /// The lowest position that the view covers, and one past the highest.
    pub start: usize,
    pub end: usize,
}

impl<'n> Region<'n> {
    pub fn of(node: &'n Node) -> Option<Self> {
        let Kind::View(view) = &node.kind else { return None };
        let ((space, base), layout) = (view.space()?, view.layout());
        let mut region = Region { space: (space, view.dtype()), layout, start: 0, end: 0 };
        let end = if layout.len() == 0 { 1 } else { layout.end() };
        region.end = base + end;
        region.start = region.end - if layout.len() == 0 { 1 } else { region.span(|_| true) };
        Some(region)
    }

    /// Returns the size and the absolute stride of each axis, except for broadcast axes and axes of size 1.
    fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        let all = self.layout.shape().iter().zip(self.layout.strides());
        all.map(|(&extent, stride)| (extent, stride.unsigned_abs()))
            .filter(|&(extent, stride)| extent > 1 && stride > 0)
    }

    /// Returns the number of positions spanned by the axes whose strides satisfy `counts`.
    fn span(&self, counts: impl Fn(usize) -> bool) -> usize {
        let counted = self.axes().filter(|&(_, stride)| counts(stride));
        counted.map(|(extent, stride)| (extent - 1) * stride).sum::<usize>() + 1
    }

    /// Returns a non-zero key that uniquely identifies the region's storage and dtype.
    pub fn key(&self) -> usize {
        // The keys of two storages cannot collide, since a storage has more bytes than there are dtypes.
        self.space.0 + 1 + self.space.1 as usize
    }

    /// Returns a non-zero hash of the region's storage and start.
    pub fn start_key(&self) -> usize {
        (self.key().rotate_left(24) ^ self.start << 1) | 1
    }

    pub fn is_empty(&self) -> bool {
        self.layout.len() == 0
    }

    /// Whether the view covers some element more than once.
    pub fn repeats(&self) -> bool {
        self.axes().map(|(extent, _)| extent).product::<usize>() < self.layout.len()
    }

    pub fn is_same(&self, other: &Region) -> bool {
        let (shape, [a, b]) = (self.layout.shape(), [self, other].map(|it| it.layout.strides()));
        (self.space, self.start, shape) == (other.space, other.start, other.layout.shape())
            && (0..shape.len()).all(|axis| shape[axis] <= 1 || a[axis] == b[axis])
    }

    /// Whether the two regions may share an element. An empty view counts as overlapping every other view of its
    /// storage.
    pub fn overlaps(&self, other: &Region) -> bool {
        let is_empty = self.is_empty() || other.is_empty();
        if self.space != other.space || self.start == other.start || is_empty {
            return self.space == other.space;
        }
        // Two bands of columns are disjoint if they do not overlap modulo the row stride.
        let keep_apart = |(_, period): (usize, usize)| {
            let [own, others] = [self, other].map(|it| it.span(|stride| stride % period != 0));
            let gap = (other.start % period + period - self.start % period) % period;
            own <= gap && gap + others <= period
        };
        self.start < other.end
            && other.start < self.end
            && !self.axes().chain(other.axes()).any(keep_apart)
    }
}

/// A flat vector that stands for the elements of a storage from `start` on.
pub struct FlatStorage<'a> {
    values: Expr<'a>,
    start: usize,
    /// The latest reshape of `values`. It is reused, so that the gradients of the views that slice it are concatenated.
    grid: Expr<'a>,
}

impl<'a> FlatStorage<'a> {
    pub fn new(values: Expr<'a>, start: usize) -> Self {
        FlatStorage { grid: values.clone(), values, start }
    }

    pub fn view(&mut self, region: &Region) -> Result<Expr<'a>> {
        let (shape, strides) = (region.layout.shape(), region.layout.strides());
        let extent = |axis: usize| if strides[axis] == 0 { 1 } else { shape[axis] };
        let mut axes: Dims<usize> = (0..shape.len()).collect();
        axes.sort_unstable_by_key(|&axis| (std::cmp::Reverse(strides[axis].abs()), axis));

        // The sizes and strides of the axes from the outermost to the innermost, with contiguous neighbours merged.
        let mut runs: List<(usize, usize)> = List::new();
        for &axis in axes.iter().filter(|&&axis| extent(axis) > 1) {
            let (extent, stride) = (extent(axis), strides[axis].unsigned_abs());
            match runs.last_mut().filter(|outer| outer.1 == extent * stride) {
                Some(outer) => *outer = (outer.0 * extent, stride),
                None => runs.push((extent, stride)),
            }
        }
        if runs.last().is_none_or(|&(_, stride)| stride > 1) {
            runs.push((1, 1));
        }
        let first = region.start - self.start;
        let picked = match self.sliced(&runs, first) {
            Some(sliced) => sliced,
            None => self.gathered(&runs, first)?,
        };

        let place = |axis| axes.iter().position(|&it| it == axis).expect("each axis is listed");
        let places: Dims<usize> = (0..shape.len()).map(place).collect();
        let forward = picked.reshape(Shape::of(axes.iter().map(|&it| extent(it)))).permute(&places);
        let backward = (0..shape.len()).filter(|&axis| strides[axis] < 0);
        Ok(backward.fold(forward, |x, axis| x.flip(axis as isize)).broadcast(shape))
    }

    /// Returns the runs as a slice of a reshape of the vector, if they can be written that way.
    fn sliced(&mut self, runs: &[(usize, usize)], first: usize) -> Option<Expr<'a>> {
        let (mut period, mut block) = (self.values.extents().ok()?[0], List::new());
        for &(extent, stride) in runs {
            let (room, start) = (period / stride, first % period / stride);
            if period % stride != 0 || start + extent > room {
                return None;
            }
            block.push((room, start, extent));
            period = stride;
        }
        let grid = Shape::of(block.iter().map(|&(room, ..)| room));
        grid.require_rank().ok()?;
        if self.grid.0.shape != grid {
            self.grid = self.values.clone().reshape(grid);
        }
        block.iter().enumerate().try_fold(self.grid.clone(), |x, (axis, &(_, start, extent))| {
            x.picked(axis, start, 1, extent).ok()
        })
    }

    fn gathered(&self, runs: &[(usize, usize)], first: usize) -> Result<Expr<'a>> {
        let mut index = positions(1)? + first;
        for &(extent, stride) in runs {
            index = (index.unsqueeze(1) + positions(extent)? * stride).flatten(0);
        }
        Ok(Expr::call(Gather { bounds: Bounds::Clip, axis: 0 }, [self.values.clone(), index]))
    }
}

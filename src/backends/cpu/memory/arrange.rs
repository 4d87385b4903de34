//! Merges and reorders the axes of operands, so that neither a high rank nor a transpose costs anything by itself.
//!
//! An *arranged* operand is a stack of matrices, called *planes*: its last two axes are the rows and the columns.

use std::cmp::Reverse;

use smallvec::SmallVec;

use crate::{
    base::{Dims, sort_positions_by_key},
    memory::List,
    table::{Input, Output},
};

/// For a plane with fewer elements than this, the set-up takes longer than the computation.
pub const SMALL_PLANE: usize = 256;

/// A group of axes, outermost first, that every operand can step through as a single axis. An empty group has length 1.
#[derive(Clone, Default)]
pub struct MergedAxis(SmallVec<[u8; 16]>);

impl MergedAxis {
    #[inline]
    pub fn single(axis: usize) -> MergedAxis {
        MergedAxis(SmallVec::from_buf_and_len([axis as u8; 16], 1))
    }

    pub fn contains(&self, axis: usize) -> bool {
        self.0.contains(&(axis as u8))
    }

    pub fn extent(&self, shape: &[usize]) -> usize {
        self.0.iter().map(|&axis| shape[usize::from(axis)]).product()
    }

    /// The absolute stride of this merged axis in `operand`.
    pub fn stride(&self, operand: &Input) -> usize {
        self.0.last().map_or(0, |&axis| operand.strides()[usize::from(axis)].unsigned_abs())
    }
}

/// The axes of an arranged operand, outermost first. Original axes of length 1 may be left out of all groups.
pub type MergedAxes = SmallVec<[MergedAxis; 6]>;

/// The inputs of a program, arranged.
pub type Inputs<'a> = List<Input<'a>>;

/// Sorts `axes` by their absolute strides in `leader`, largest first.
pub fn in_memory_order(axes: impl IntoIterator<Item = usize>, leader: &Input) -> Dims<usize> {
    let mut axes: Dims<usize> = axes.into_iter().collect();
    sort_positions_by_key(&mut axes, |axis| Reverse(leader.strides()[axis].unsigned_abs()));
    axes
}

/// Merges consecutive entries of `axes` wherever the strides of all operands allow it.
pub fn merge<'a>(
    axes: impl IntoIterator<Item = usize>,
    shape: &[usize],
    operands: impl Iterator<Item = &'a Input<'a>> + Clone,
) -> MergedAxes {
    let mut groups = MergedAxes::new();
    let mut outer = None;
    for axis in axes.into_iter().filter(|&axis| shape[axis] != 1) {
        let follows = |outer: usize| {
            let mut strides = operands.clone().map(Input::strides);
            strides
                .all(|strides| strides[outer] == strides[axis].wrapping_mul(shape[axis] as isize))
        };
        match groups.last_mut() {
            Some(group) if outer.is_some_and(follows) => group.0.push(axis as u8),
            _ => groups.push(MergedAxis::single(axis)),
        }
        outer = Some(axis);
    }
    groups
}

/// Merges the axes of `operand` without reordering them, and pads the result to at least two groups.
pub fn in_logical_order(operand: &Input) -> MergedAxes {
    let mut groups = merge(0..operand.shape().len(), operand.shape(), [operand].into_iter());
    while groups.len() < 2 {
        groups.insert(0, MergedAxis::default());
    }
    groups
}

/// Arranges operands for a kernel that works along the last axis, which becomes the columns of each plane.
///
/// The other axes are merged for all `operands`, in the memory order of the first operand. The innermost merged axis
/// becomes the rows, unless it is shorter than `least` and another is longer. In that case the longest becomes the
/// rows, and the planes interleave in memory, which the returned flag reports.
pub fn as_lines(operands: &[&Input], least: usize) -> (MergedAxes, bool) {
    let (shape, last) = (operands[0].shape(), operands[0].shape().len() - 1);
    let mut groups = merge(in_memory_order(0..last, operands[0]), shape, operands.iter().copied());
    let extent = |index: usize| groups[index].extent(shape);
    let longest = (0..groups.len()).max_by_key(|&index| extent(index));
    let outer =
        longest.filter(|&index| index + 1 < groups.len() && extent(groups.len() - 1) < least);
    let rows = match outer {
        Some(index) => groups.remove(index),
        None => innermost(&mut groups),
    };
    groups.extend([rows, MergedAxis::single(last)]);
    (groups, outer.is_some())
}

/// Removes and returns the innermost group, or returns an empty group if there is none.
pub fn innermost(groups: &mut MergedAxes) -> MergedAxis {
    groups.pop().unwrap_or_default()
}

/// `input` with one axis for each group.
pub fn arrange<'a>(input: &'a Input, groups: &[MergedAxis]) -> Input<'a> {
    input
        .grouped(groups.iter().map(|group| &group.0[..]))
        .expect("the groups were merged for this operand")
}

/// `input` with its axes in this order.
pub fn permuted<'a>(input: &'a Input, order: [usize; 4]) -> Input<'a> {
    arrange(input, &order.map(MergedAxis::single))
}

pub fn permuted_mut<'a>(output: &'a mut Output, order: [usize; 4]) -> Output<'a> {
    arrange_mut(output, &order.map(MergedAxis::single))
}

pub fn arrange_all<'a>(inputs: &'a [Input], groups: &[MergedAxis]) -> Inputs<'a> {
    inputs.iter().map(|input| arrange(input, groups)).collect()
}

pub fn arrange_mut<'a>(output: &'a mut Output, groups: &[MergedAxis]) -> Output<'a> {
    output
        .grouped_mut(groups.iter().map(|group| &group.0[..]))
        .expect("the groups were merged for this operand")
}

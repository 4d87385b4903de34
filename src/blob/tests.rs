//! Tests that the safe internal interfaces reject invalid requests, which no public call can make.

use super::Blob;
use crate::base::{DType, Layout, Relayout};

fn zeros(shape: [usize; 2]) -> Blob {
    Blob::zeros(shape, DType::F32).unwrap()
}

#[test]
#[should_panic(expected = "layout differs from the plan")]
fn a_relayout_fits_only_the_layout_that_it_was_made_for() {
    let transpose = Relayout::identity(zeros([8, 8]).layout()).swapped(0, 1);
    zeros([2, 2]).view().through(&transpose, |_| 0);
}

#[test]
#[should_panic(expected = "starts outside")]
fn a_slice_cannot_slide_out_of_its_array() {
    let rows = zeros([8, 2]);
    let three = Relayout::identity(rows.layout()).sliding(0, 0, 1, 3);
    assert_eq!(rows.view().through(&three, |_| 5).layout().offset(), 10);
    rows.view().through(&three, |_| 6);
}

#[test]
#[should_panic(expected = "cannot be broadcast")]
fn an_output_cannot_be_broadcast() {
    let mut row = zeros([1, 2]);
    let repeated = Relayout::identity(row.layout()).broadcast(&[3, 2].into());
    row.view_mut().through(&repeated);
}

#[test]
fn axes_are_grouped_only_as_they_lie_and_once_each() {
    let layout = Layout::dense([2, 3, 1, 4].into()).unwrap();
    let grouped = |groups: &[&[u8]]| layout.grouped(groups.iter().copied());
    let matrix = grouped(&[&[3], &[], &[0, 1]]).unwrap();
    assert_eq!((&matrix.shape()[..], matrix.strides()), (&[4, 1, 6][..], &[1, 0, 4][..]));
    let wrong: [&[&[u8]]; 4] =
        [&[&[1, 0], &[3]], &[&[0, 3], &[1]], &[&[0], &[1], &[3], &[3]], &[&[0], &[1]]];
    assert!(wrong.into_iter().all(|groups| grouped(groups).is_none()));
}

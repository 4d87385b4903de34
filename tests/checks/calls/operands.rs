//! Fuzzed blobs, and the view operations (moves) that turn each blob into a call's operand.

use blobmath::{DType::*, *};

use super::choices::{Choices, MOST, SPECIAL, len_of};

#[derive(Clone, Copy)]
pub enum Contents {
    Numbers,
    IndicesBelow(usize),
    AscendingBelow(usize),
}

#[derive(Debug)]
pub enum Move {
    Transpose,
    Swap(isize, isize),
    Permute(Vec<usize>),
    Reshape(Vec<usize>),
    Slice(isize, usize, usize),
    Step(isize, isize),
    Index(isize, usize),
    /// Skipped when the operand is an output.
    Broadcast(Vec<usize>),
}

macro_rules! follow {
    ($name:ident: $View:ident, $broadcast:expr) => {
        pub fn $name<'a>(whole: $View<'a>, moves: &[Move]) -> Result<$View<'a>> {
            moves.iter().try_fold(whole, |view, next| match *next {
                Move::Transpose => view.t(),
                Move::Swap(a, b) => view.swap_axes(a, b),
                Move::Permute(ref axes) => view.permute(axes),
                Move::Reshape(ref shape) => view.reshape(&shape[..]),
                Move::Slice(axis, start, last) => view.slice(axis, start..=last),
                Move::Step(axis, step) => view.step(axis, step),
                Move::Index(axis, index) => view.index(axis, index),
                Move::Broadcast(ref shape) => $broadcast(view, &shape[..]),
            })
        }
    };
}

follow!(follow: View, View::broadcast);
follow!(follow_mut: ViewMut, |view, _| Ok(view));

impl Choices<'_> {
    /// Returns the moves that make an operand of `blob`. Usually it also replaces `blob`, so that the operand has this
    /// shape and dtype.
    pub fn operand(
        &mut self,
        blob: &mut Blob,
        (shape, dtype, contents): (&[usize], DType, Contents),
        may_repeat: bool,
    ) -> Vec<Move> {
        let (mut shape, mut dtype) = (shape.to_vec(), dtype);
        match self.below(32) {
            0..8 if **blob.shape() == *shape && blob.dtype() == dtype => return Vec::new(),
            28 => return (0..self.below(4)).map(|_| self.any_move()).collect(),
            29 => shape = self.shape(),
            30 => shape = vec![len_of(&shape)],
            31 => dtype = self.dtype(),
            _ => {}
        }
        let is_flagged = shape.len() == 2 && self.one_in(5);
        let (stored, moves) = match is_flagged {
            true => (vec![shape[1], shape[0]], Vec::new()),
            false if self.one_in(2) => self.placement(&shape, may_repeat),
            false => (shape, Vec::new()),
        };
        if let Some(fresh) = self.blob(stored, dtype, contents) {
            *blob = fresh;
            blob.set_transposed(is_flagged);
            blob.keep_packed(self.one_in(6));
        }
        moves
    }

    /// Picks a stored shape and the moves from it to `shape`. The view reaches both the first and the last element in
    /// memory.
    fn placement(&mut self, shape: &[usize], may_repeat: bool) -> (Vec<usize>, Vec<Move>) {
        let (rank, turn) = (shape.len(), self.below(shape.len()));
        let order = Vec::from_iter((0..rank).map(|axis| (axis + turn) % rank));
        let (mut stored, mut moves) = (vec![0; rank], vec![Move::Permute(order.clone())]);
        for (axis, &extent) in shape.iter().enumerate() {
            let step: isize = self.pick(&[1, 1, 1, 1, -1, 2, -2]);
            let own = if may_repeat && self.one_in(6) { 1 } else { extent };
            stored[order[axis]] =
                own.saturating_mul(step.unsigned_abs()).saturating_sub(step.unsigned_abs() - 1);
            moves.push(Move::Step(axis as isize, step));
        }
        moves.push(Move::Broadcast(shape.into()));
        (stored, moves)
    }

    fn any_move(&mut self) -> Move {
        match self.below(8) {
            0 => Move::Transpose,
            1 => Move::Swap(self.axis(), self.axis()),
            2 => Move::Permute((0..self.below(4)).map(|_| self.count()).collect()),
            3 => Move::Reshape(self.shape()),
            4 => Move::Slice(self.axis(), self.count(), self.count()),
            5 => Move::Step(self.axis(), self.axis()),
            6 => Move::Index(self.axis(), self.count()),
            _ => Move::Broadcast(self.shape()),
        }
    }

    /// Its memory is a `Vec` without slack, so that a stray access is outside an allocation.
    fn blob(&mut self, shape: Vec<usize>, dtype: DType, contents: Contents) -> Option<Blob> {
        let len = Some(len_of(&shape)).filter(|&len| len <= MOST)?;
        let (seed, unit, is_special) = (self.below(256), self.pick(&[1.0, 0.37]), self.one_in(6));
        let values = (0..len).map(|at| {
            let draw = (((at + seed) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize;
            match contents {
                _ if is_special && draw.is_multiple_of(3) => SPECIAL[draw / 3 % SPECIAL.len()],
                Contents::Numbers => ((draw % 7) as f64 - 3.0) * unit,
                Contents::IndicesBelow(end) => (draw % end.max(1)) as f64,
                Contents::AscendingBelow(end) => (at.saturating_mul(end) / len) as f64,
            }
        });
        macro_rules! converted {
            ($($dtype:ident: $convert:expr),*) => {
                match dtype {
                    $($dtype => Blob::from_vec(shape, values.map($convert).collect()),)*
                    _ => Blob::from_vec(shape, values.collect()),
                }
            };
        }
        let blob = converted!(
            Bool: |x| x > 0.0, U8: |x| x as i64 as u8, I8: |x| x as i8, U16: |x| x as i64 as u16,
            I16: |x| x as i16, U32: |x| x as i64 as u32, I32: |x| x as i32, U64: |x| x as i64 as u64,
            I64: |x| x as i64, F16: f16::from_f64, BF16: bf16::from_f64, F32: |x| x as f32
        );
        blob.ok()
    }
}

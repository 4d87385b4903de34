//! Packs operands into the contiguous host memory that MPI needs, and unpacks the results.
#![allow(unsafe_code)]

use std::{mem, slice};

use super::link::PIECE;
use crate::{
    base::{DType, Result, with_element},
    blob::{Blob, ViewMut},
    expr::assign,
};

/// One or more operands, concatenated, each in row-major order.
pub struct Message<'a> {
    parts: Vec<ViewMut<'a>>,
    /// A packed copy of the operands. It is `None` if there is a single operand that can be sent in place.
    packed: Option<Blob>,
}

impl<'a> Message<'a> {
    pub fn of(view: ViewMut<'a>) -> Result<Message<'a>> {
        let dtype = view.dtype();
        Message::new(vec![view], dtype)
    }

    /// Groups operands into messages, so that small operands share one. The grouping depends only on shapes and dtypes,
    /// because everything else may differ between ranks.
    pub fn all(
        views: &'a mut [ViewMut],
        in_transit: impl Fn(DType) -> DType,
    ) -> Result<Vec<Message<'a>>> {
        let (mut messages, mut open) = (Vec::new(), DType::ALL.map(|_| (Vec::new(), 0usize)));
        for view in views.iter_mut().map(ViewMut::reborrow) {
            let dtype = in_transit(view.dtype());
            let ((parts, bytes), own) =
                (&mut open[dtype as usize], view.len().saturating_mul(dtype.size()));
            if own >= PIECE / 8 {
                messages.push(Message::new(vec![view], dtype)?);
                continue;
            }
            if *bytes + own > PIECE {
                messages.push(Message::new(mem::take(parts), dtype)?);
                *bytes = 0;
            }
            parts.push(view);
            *bytes += own;
        }
        for ((parts, _), dtype) in
            open.into_iter().zip(DType::ALL).filter(|((parts, _), _)| !parts.is_empty())
        {
            messages.push(Message::new(parts, dtype)?);
        }
        Ok(messages)
    }

    /// Everything that can fail happens here, before the ranks agree to go ahead.
    fn new(parts: Vec<ViewMut<'a>>, dtype: DType) -> Result<Message<'a>> {
        let is_ready =
            matches!(&parts[..], [only] if only.dtype() == dtype && only.layout().is_dense());
        let packed = if is_ready { None } else { Some(pack(&parts, dtype)?) };
        let mut message = Message { parts, packed };
        message.bytes()?;
        Ok(message)
    }

    pub fn whole(&mut self) -> ViewMut<'_> {
        self.packed.as_mut().map_or_else(|| self.parts[0].reborrow(), Blob::view_mut)
    }

    /// The raw bytes for MPI, which only ever overwrites them with other ranks' elements of the same dtype.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        let whole = self.whole();
        with_element!(whole.dtype(), T => {
            let elements = whole.into_mut_slice::<T>("staging")?;
            // SAFETY: these are the same bytes, an element has no padding, and the ranks agree on
            // the dtype before any byte moves, so a bool stays 0 or 1.
            Ok(unsafe { slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size_of_val(elements)) })
        })
    }

    /// Copies the received data back to the operands.
    pub fn deliver(self) -> Result<()> {
        let (Some(packed), mut start) = (self.packed, 0) else { return Ok(()) };
        for mut part in self.parts {
            let own = packed.slice(0, start..start + part.len())?.reshape(part.shape())?;
            let dtype = part.dtype();
            assign(&mut part, own.expr().cast(dtype))?;
            start += part.len();
        }
        Ok(())
    }
}

/// Packs the operands on the thread's device, so that a GPU downloads one buffer rather than many.
fn pack(parts: &[ViewMut], dtype: DType) -> Result<Blob> {
    let (mut packed, mut start) = (Blob::zeros([parts.iter().map(ViewMut::len).sum()], dtype)?, 0);
    for part in parts {
        let mut own = packed.slice_mut(0, start..start + part.len())?.reshape(part.shape())?;
        assign(&mut own, part.view().expr().cast(dtype))?;
        start += part.len();
    }
    Ok(packed)
}
